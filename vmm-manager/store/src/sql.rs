//! A statement and a row, in a form that suits both databases. Every column is text or a 64-bit number.

use std::fmt::Write;
use std::str::FromStr;

use jiff::Timestamp;
use serde::de::DeserializeOwned;
use sqlx::postgres::PgRow;
use sqlx::query::Query;
use sqlx::sqlite::SqliteRow;
use sqlx::{AssertSqlSafe, Column, Decode, Encode, Postgres, Row as _, Sqlite, Type, TypeInfo};
use uuid::Uuid;

use crate::error::Result;

#[derive(Clone)]
pub enum Value {
    Text(Option<String>),
    Number(Option<i64>),
}

macro_rules! values_from {
    ($($source:ty => $kind:ident($convert:expr)),* $(,)?) => {$(
        impl From<Option<$source>> for Value {
            fn from(value: Option<$source>) -> Self {
                Self::$kind(value.map($convert))
            }
        }

        impl From<$source> for Value {
            fn from(value: $source) -> Self {
                Some(value).into()
            }
        }
    )*};
}

/// PostgreSQL refuses a NUL. Nothing that is stored has one, so a search for one must just find nothing.
fn without_nul(text: impl Into<String>) -> String {
    let text = text.into();
    if text.contains('\0') { text.replace('\0', "\u{1}\u{fffd}") } else { text }
}

values_from! {
    String => Text(without_nul),
    &String => Text(without_nul),
    &str => Text(without_nul),
    Uuid => Text(String::from),
    i64 => Number(i64::from),
    u32 => Number(i64::from),
    bool => Number(i64::from),
    u64 => Number(|amount| i64::try_from(amount).unwrap_or(i64::MAX)),
    Timestamp => Number(Timestamp::as_millisecond),
}

/// A statement. Its text is built only from literals and numbers, and everything else is a bound value.
#[derive(Clone)]
pub struct Sql {
    text: String,
    values: Vec<Value>,
}

/// `sql!(text, first, second)` gives the values of `$1` and `$2`.
macro_rules! sql {
    ($text:expr $(, $value:expr)* $(,)?) => {
        $crate::sql::Sql::new($text, vec![$($value.into()),*])
    };
}
pub(super) use sql;

impl Sql {
    pub fn new(text: &'static str, values: Vec<Value>) -> Self {
        Self { text: text.into(), values }
    }

    /// Builds an insert of `row`. The row must come from SQLite's `table`, since its column names go into the text.
    pub fn copying(row: &Row, table: &'static str) -> Result<Self> {
        let Row::Sqlite(source) = row else { return Err(sqlx::Error::RowNotFound.into()) };
        let columns = Vec::from_iter(source.columns().iter().filter(|column| column.name() != "rowid"));
        let names = Vec::from_iter(columns.iter().map(|column| column.name())).join(", ");
        let mut insert = Self { text: format!("INSERT INTO {table} ({names}) VALUES"), values: Vec::new() };
        for (position, column) in columns.iter().enumerate() {
            let value = match column.type_info().name() {
                "TEXT" => Value::Text(row.get(column.name())?),
                _ => Value::Number(row.get(column.name())?),
            };
            insert.bind(if position == 0 { " (" } else { ", " }, value);
        }
        insert.push(")");
        Ok(insert)
    }

    /// Makes one script for SQLite. sqlx numbers the parameters through a whole script, so they are renumbered.
    pub fn join(statements: impl Iterator<Item = Self>) -> Self {
        let mut script = Self::new("", Vec::new());
        for statement in statements {
            let mut pieces = statement.text.split('$');
            script.text.extend(pieces.next());
            for piece in pieces {
                let rest = piece.trim_start_matches(|character: char| character.is_ascii_digit());
                let _ = match piece[..piece.len() - rest.len()].parse::<usize>() {
                    Ok(number) => write!(script.text, "${}{rest}", script.values.len() + number),
                    Err(_) => write!(script.text, "${piece}"),
                };
            }
            script.text.push_str(";\n");
            script.values.extend(statement.values);
        }
        script
    }

    pub fn push(&mut self, text: &'static str) -> &mut Self {
        self.text.push_str(text);
        self
    }

    /// Each different number makes another prepared statement, so use it only for a few small ones.
    pub fn push_number(&mut self, number: u32) -> &mut Self {
        self.text.push_str(&number.to_string());
        self
    }

    /// Adds `text`, and then a parameter for `value`.
    pub fn bind(&mut self, text: &'static str, value: impl Into<Value>) -> &mut Self {
        self.values.push(value.into());
        let _ = write!(self.text, "{text}${}", self.values.len());
        self
    }

    pub fn bind_some(&mut self, text: &'static str, value: Option<impl Into<Value>>) -> &mut Self {
        match value {
            Some(value) => self.bind(text, value),
            None => self,
        }
    }

    pub fn query<Db: sqlx::Database>(&self) -> Query<'_, Db, Db::Arguments>
    where
        for<'a> Option<&'a str>: Encode<'a, Db> + Type<Db>,
        for<'a> Option<i64>: Encode<'a, Db> + Type<Db>,
    {
        self.values.iter().fold(sqlx::query(AssertSqlSafe(self.text.as_str())), |query, value| match value {
            Value::Text(text) => query.bind(text.as_deref()),
            Value::Number(number) => query.bind(*number),
        })
    }
}

pub enum Row {
    Sqlite(SqliteRow),
    Postgres(PgRow),
}

impl Row {
    pub fn get<'a, T>(&'a self, column: &str) -> Result<T>
    where
        T: Decode<'a, Sqlite> + Type<Sqlite> + Decode<'a, Postgres> + Type<Postgres>,
    {
        Ok(match self {
            Self::Sqlite(row) => row.try_get(column),
            Self::Postgres(row) => row.try_get(column),
        }?)
    }

    /// Zero for a NULL.
    pub fn amount(&self, column: &str) -> Result<u64> {
        Ok(self.get::<Option<i64>>(column)?.unwrap_or(0).max(0).cast_unsigned())
    }

    pub fn flag(&self, column: &str) -> Result<bool> {
        Ok(self.amount(column)? != 0)
    }

    pub fn time(&self, column: &str) -> Result<Option<Timestamp>> {
        let milliseconds: Option<i64> = self.get(column)?;
        Ok(milliseconds.map(Timestamp::from_millisecond).transpose().map_err(sqlx::Error::decode)?)
    }

    pub fn parsed<T: FromStr<Err: std::fmt::Display>>(&self, column: &str) -> Result<T> {
        let unreadable = |error: T::Err| sqlx::Error::Decode(error.to_string().into());
        Ok(self.get::<&str>(column)?.parse().map_err(unreadable)?)
    }

    pub fn json<T: DeserializeOwned>(&self, column: &str) -> Result<T> {
        Ok(serde_json::from_str(self.get(column)?)?)
    }
}

pub fn id(row: &Row) -> Result<Uuid> {
    row.parsed("id")
}

pub fn record<T: DeserializeOwned>(row: &Row) -> Result<T> {
    row.json("record")
}
