//! TOML values that remember where they stand.

use std::ops::Range;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::{Problem, value};

/// A value and the key that it was given for.
#[derive(Clone, Copy)]
pub(super) struct Field<'a> {
    pub key: &'a str,
    value: &'a Spanned<DeValue<'a>>,
}

impl<'a> Field<'a> {
    pub(super) fn span(self) -> Range<usize> {
        self.value.span()
    }

    pub(super) fn problem(self, message: impl Into<String>) -> Problem {
        Problem::new(message).at(&self.span())
    }

    /// The value as text, so that quotes around a number change nothing.
    pub(super) fn text(self) -> Result<String, Problem> {
        match self.value.get_ref() {
            DeValue::String(text) => Ok(text.trim().to_owned()),
            DeValue::Integer(number) => Ok(number.to_string()),
            DeValue::Float(number) => Ok(number.to_string()),
            DeValue::Boolean(truth) => Ok(truth.to_string()),
            other => Err(self.wrong_type("a string or a number", other)),
        }
    }

    fn wrong_type(self, wanted: &str, found: &DeValue<'_>) -> Problem {
        let message = format!("expected {wanted}, found TOML's {}", found.type_str());
        self.problem(message).of(self.key)
    }

    pub(super) fn parse<T>(
        self,
        parse: impl FnOnce(&str) -> Result<T, Problem>,
    ) -> Result<T, Problem> {
        parse(&self.text()?).map_err(|problem| problem.of(self.key).at(&self.span()))
    }

    /// The items of an array, of which there may be `most`. Anything else is a list of one.
    pub(super) fn items(self, most: usize) -> Result<Vec<Self>, Problem> {
        let DeValue::Array(array) = self.value.get_ref() else {
            return Ok(vec![self]);
        };
        let items: Vec<_> = array.iter().map(|value| Self { value, ..self }).collect();
        match items.get(most) {
            Some(extra) => Err(extra.problem(format!("at most {most} fit")).of(self.key)),
            None => Ok(items),
        }
    }

    pub(super) fn is_table(self) -> bool {
        self.value.get_ref().is_table()
    }

    /// The table that it holds, which may have only these keys.
    pub(super) fn table(self, keys: &[&'static str]) -> Result<Table<'a>, Problem> {
        Table::new(self.key, self.entries()?, self.span(), keys)
    }

    pub(super) fn entries(self) -> Result<Vec<Self>, Problem> {
        match self.value.get_ref() {
            DeValue::Table(table) => Ok(entries(table)),
            other => Err(self.wrong_type("a table", other)),
        }
    }
}

/// A table's entries, in the order of the file.
pub(super) fn entries<'a>(table: &'a DeTable<'a>) -> Vec<Field<'a>> {
    let field = |(key, value): (&'a Spanned<_>, _)| Field {
        key: AsRef::as_ref(key.get_ref()),
        value,
    };
    let mut fields: Vec<_> = table.iter().map(field).collect();
    fields.sort_by_key(|field| field.span().start);
    fields
}

/// A table whose keys are all known.
#[derive(Default)]
pub(super) struct Table<'a> {
    what: &'a str,
    fields: Vec<Field<'a>>,
    /// None for a table that the file leaves out.
    span: Option<Range<usize>>,
}

impl<'a> Table<'a> {
    pub(super) fn new(
        what: &'a str,
        entries: Vec<Field<'a>>,
        span: Range<usize>,
        keys: &[&'static str],
    ) -> Result<Self, Problem> {
        let mut table = Self {
            what,
            fields: Vec::new(),
            span: Some(span),
        };
        let kind = format!("{what} key");
        for field in entries {
            let key = value::word(&kind, field.key, keys);
            let key = key.map_err(|problem| problem.at(&field.span()))?;
            if table.get(key).is_some() {
                return Err(field.problem(format!("`{key}` is given twice")));
            }
            table.fields.push(Field { key, ..field });
        }
        Ok(table)
    }

    pub(super) fn get(&self, key: &str) -> Option<Field<'a>> {
        self.fields.iter().copied().find(|field| field.key == key)
    }

    pub(super) fn require(&self, key: &str) -> Result<Field<'a>, Problem> {
        let missing = || self.problem(key, format!("this {} needs a `{key}`", self.what));
        self.get(key).ok_or_else(missing)
    }

    pub(super) fn parse<T>(
        &self,
        key: &str,
        parse: impl FnOnce(&str) -> Result<T, Problem>,
    ) -> Result<Option<T>, Problem> {
        self.get(key).map(|field| field.parse(parse)).transpose()
    }

    /// The items under `key`, if it is given.
    pub(super) fn list(&self, key: &str, most: usize) -> Result<Option<Vec<Field<'a>>>, Problem> {
        self.get(key).map(|field| field.items(most)).transpose()
    }

    pub(super) fn parse_list<T>(
        &self,
        key: &str,
        most: usize,
        parse: impl Fn(&str) -> Result<T, Problem>,
    ) -> Result<Option<Vec<T>>, Problem> {
        let each = |items: Vec<Field<'_>>| items.iter().map(|item| item.parse(&parse)).collect();
        self.list(key, most)?.map(each).transpose()
    }

    /// A problem on the line of `key`, or else where the table starts.
    pub(super) fn problem(&self, key: &str, message: impl Into<String>) -> Problem {
        match self.get(key) {
            Some(field) => field.problem(message),
            None => self.locate(Problem::new(message)),
        }
    }

    /// Places a problem that has no line yet where the table starts.
    pub(super) fn locate(&self, problem: Problem) -> Problem {
        self.span.iter().fold(problem, Problem::at)
    }
}
