//! The files that `include` names.

use std::path::{Path, PathBuf};

use toml::Spanned;

use super::problem::Problem;
use super::source::Source;

impl Source {
    /// Reads the files that `patterns` name, in order of name. `absent` gets each glob's folder that does not exist.
    pub fn includes(
        &self,
        patterns: &[Spanned<String>],
        absent: &mut Vec<PathBuf>,
    ) -> Result<Vec<Self>, Problem> {
        let folder = PathBuf::from(glob::Pattern::escape(&self.resolve("").to_string_lossy()));
        // Editors leave hidden copies beside the files that they have open.
        let options = glob::MatchOptions { require_literal_leading_dot: true, ..Default::default() };
        let mut seen: std::collections::HashSet<_> = self.path.canonicalize().into_iter().collect();
        let mut sources = Vec::new();
        for pattern in patterns {
            let wrong = |error: &dyn std::fmt::Display| {
                self.at(
                    pattern,
                    format!("cannot include {:?}: {error}", pattern.get_ref()),
                    "check the path, which is relative to this file",
                )
            };
            let is_literal = glob::Pattern::escape(pattern.get_ref()) == *pattern.get_ref();
            let paths = if is_literal {
                vec![self.resolve(pattern.get_ref())]
            } else {
                let fixed = Path::new(pattern.get_ref())
                    .ancestors()
                    .find(|path| !path.to_string_lossy().contains(['*', '?', '[']));
                absent.extend(
                    fixed.map(|folder| self.resolve(folder)).filter(|folder| !folder.join(".").exists()),
                );
                let found = glob::glob_with(&folder.join(pattern.get_ref()).to_string_lossy(), options);
                found
                    .map_err(|error| wrong(&error))?
                    .collect::<Result<_, _>>()
                    .map_err(|error| wrong(&error))?
            };
            for path in paths {
                if seen.insert(path.canonicalize().map_err(|error| wrong(&error))?) {
                    sources.push(Self::read(&path)?);
                }
            }
        }
        Ok(sources)
    }
}
