//! One configuration file's text, and places in it.

use std::path::{Path, PathBuf};
use std::rc::Rc;

use serde::de::DeserializeOwned;
use toml::Spanned;

use super::problem::{self, Problem};
use super::shares::{self, Share};

const LARGEST_FILE: u64 = 1 << 30;

/// In bytes: the largest file that is parsed in one piece, and the usual size of a share of a larger one.
const SMALL_FILE: usize = 8 << 10;
const SHARE: usize = 128 << 10;

pub struct Source {
    pub path: PathBuf,
    file: Rc<String>,
    /// What [`Self::parse`] reads, and what it leaves to [`Self::take_shares`].
    own: Share,
    tenants: Vec<Share>,
}

impl Source {
    pub fn new(path: &Path, text: String) -> Self {
        let (tenants, own) = match text.len() {
            0..=SMALL_FILE => (Vec::new(), Share::whole(&text)),
            length => shares::divide(&text, length.div_ceil(SHARE)),
        };
        Self { path: path.into(), file: Rc::new(text), own, tenants }
    }

    /// The tenants of a large file.
    pub fn take_shares(&mut self) -> impl Iterator<Item = Self> {
        self.tenants.drain(..).map(|own| Self {
            path: self.path.clone(),
            file: Rc::clone(&self.file),
            own,
            tenants: Vec::new(),
        })
    }

    pub fn read(path: &Path) -> Result<Self, Problem> {
        let problem = |cause, fix: &str| Problem { path: path.into(), line: None, cause, fix: fix.into() };
        if path.metadata().is_ok_and(|file| file.len() > LARGEST_FILE) {
            return Err(problem(
                "the file is larger than 1 GiB".into(),
                "split it, and list the parts in `include`",
            ));
        }
        match std::fs::read_to_string(path) {
            Ok(text) => Ok(Self::new(path, text)),
            Err(error) if error.kind() == std::io::ErrorKind::InvalidData => {
                Err(problem("the file is not UTF-8".into(), "save it as UTF-8"))
            }
            Err(error) => Err(problem(
                format!("cannot read it: {error}"),
                "check the path and its permissions; --config names another file",
            )),
        }
    }

    pub fn parse<T: DeserializeOwned>(&self) -> Result<T, Problem> {
        toml::from_str(&self.own.text(&self.file)).map_err(|error| {
            let (cause, fix) = problem::explain(error.message());
            Problem { line: error.span().map(|span| self.line(span.start)), ..self.problem(cause, fix) }
        })
    }

    /// Parses as much of the file as comes before its first fault.
    pub fn parse_start<T: DeserializeOwned>(&self) -> Result<T, Problem> {
        let mut result = self.parse();
        while let Err(Problem { line: Some(line @ 2..), .. }) = result {
            result = Self::new(&self.path, self.file.split_inclusive('\n').take(line - 1).collect()).parse();
            if matches!(result, Err(Problem { line: Some(next), .. }) if next >= line) {
                break;
            }
        }
        result
    }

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

    /// A path that is relative to this file.
    pub fn resolve(&self, path: impl AsRef<Path>) -> PathBuf {
        self.path.parent().unwrap_or(Path::new("")).join(path)
    }

    pub fn problem(&self, cause: impl Into<String>, fix: impl Into<String>) -> Problem {
        Problem { path: self.path.clone(), line: None, cause: cause.into(), fix: fix.into() }
    }

    pub fn at<T>(&self, place: &Spanned<T>, cause: impl Into<String>, fix: impl Into<String>) -> Problem {
        Problem { line: Some(self.line(place.span().start)), ..self.problem(cause, fix) }
    }

    /// As `file:line`.
    pub fn place<T>(&self, place: &Spanned<T>) -> String {
        format!("{}:{}", self.path.display(), self.line(place.span().start))
    }

    fn line(&self, offset: usize) -> usize {
        1 + self.file.bytes().take(self.own.locate(offset)).filter(|&byte| byte == b'\n').count()
    }
}
