//! An operator's response body, with `${fields}` to fill in.

use serde::Deserialize;

use super::problem::choose;
use super::values::wrong;

#[derive(Deserialize)]
#[serde(try_from = "String")]
pub struct Template {
    /// Each field with the text before it.
    fields: Vec<(String, Field)>,
    end: String,
}

#[derive(Clone, Copy)]
pub enum Field {
    RetryAfter,
    Limit,
    Remaining,
    Reset,
    Class,
    RequestId,
}

const FIELDS: [(&str, Field); 6] = [
    ("retry_after", Field::RetryAfter),
    ("limit", Field::Limit),
    ("remaining", Field::Remaining),
    ("reset", Field::Reset),
    ("class", Field::Class),
    ("request_id", Field::RequestId),
];

impl Template {
    pub fn render(&self, mut fill: impl FnMut(Field, &mut String)) -> String {
        let mut text = String::with_capacity(512);
        for (before, field) in &self.fields {
            text.push_str(before);
            fill(*field, &mut text);
        }
        text + &self.end
    }
}

impl TryFrom<String> for Template {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let mut fields = Vec::new();
        let mut rest = text.as_str();
        while let Some((before, after)) = rest.split_once("${") {
            let (name, after) = after
                .split_once('}')
                .ok_or_else(|| wrong("the body has `${` without `}`", "close the field"))?;
            let unknown = || {
                wrong(
                    format!("the body has the unknown field `{name}`"),
                    choose(name, FIELDS.map(|(name, _)| name)),
                )
            };
            fields.push((
                before.into(),
                FIELDS.iter().find(|(known, _)| *known == name).ok_or_else(unknown)?.1,
            ));
            rest = after;
        }
        Ok(Self { fields, end: rest.into() })
    }
}
