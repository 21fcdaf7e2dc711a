//! One SQL text for both backends, in or out of a transaction.
//!
//! ```no_run
//! # use tiphys_store::{Result, Store, sql::sql, values};
//! # async fn example(store: &Store) -> Result<()> {
//! let epoch: i64 = sql("SELECT epoch FROM slots WHERE slot = $1").bind(3).one(store).await?.get(0)?;
//!
//! let mut tx = store.begin().await?;
//! sql("UPDATE slots SET owner = NULL WHERE slot {in $1}").ids([1, 2]).run(&mut tx).await?;
//! sql("UPDATE slots SET owner = item.owner FROM {each slot, owner} WHERE slots.slot = item.slot")
//!     .each([values![3, "a"], values![4, "b"]])
//!     .run(&mut tx)
//!     .await?;
//! tx.commit().await
//! # }
//! ```
//!
//! Parameters are `$1`, `$2` and so on. Braces hold what the dialects spell differently:
//!
//! | | |
//! |---|---|
//! | `{now}` | The database's clock, in milliseconds |
//! | `{for update}`, `{for share}`, `{for key share}` | A row lock. SQLite has one writer at a time, and needs none |
//! | `{in $1}` | Membership in a list that was bound with [`Sql::ids`] |
//! | `{each a, b}` | A table named `item`, of the rows given to [`Sql::each`] |
//!
//! Write `CAST(SUM(x) AS BIGINT)`, and put a `WHERE` between `{each ..}` and `ON CONFLICT`.

use std::borrow::Cow;
use std::time::Duration;

use futures::future::BoxFuture;
use futures::{Stream, TryStreamExt};
use sqlx::postgres::PgArguments;
use sqlx::sqlite::SqliteArguments;
use sqlx::{Arguments, AssertSqlSafe, Either, Executor, PgConnection, SqliteConnection};

use crate::pool::TIMEOUT;
pub use crate::value::{Cell, Column, Param, Row, Value};
use crate::{Backend, Error, Result, Store, Tx};

/// About the most that one statement carries either way. PostgreSQL's backend needs several times that.
pub(crate) const STATEMENT_BYTES: usize = 4 << 20;

/// The text may be put together at run time, but never from what a user wrote: bind that.
pub fn sql(text: impl Into<Cow<'static, str>>) -> Sql {
    Sql { text: text.into(), params: Params::One(Vec::new()), timeout: TIMEOUT, max_bytes: usize::MAX }
}

/// A record as it is stored. [`Row::json`] reads it.
pub fn json(record: &impl serde::Serialize) -> Result<Vec<u8>> {
    serde_json::to_vec(record).map_err(|cause| Error::Data(cause.to_string()))
}

/// One row for [`Sql::each`].
#[macro_export]
macro_rules! values {
    ($($param:expr),* $(,)?) => { vec![$($crate::sql::Param::value($param)),*] };
}

#[must_use]
pub struct Sql {
    text: Cow<'static, str>,
    params: Params,
    pub(crate) timeout: Duration,
    /// Of the rows that come back.
    max_bytes: usize,
}

enum Params {
    One(Vec<Value>),
    Each(Vec<Vec<Value>>),
}

/// Where a statement runs: `&store` or `&mut tx`.
pub enum Db<'a> {
    Store(&'a Store),
    Tx(&'a mut Tx),
}

impl<'a> From<&'a Store> for Db<'a> {
    fn from(store: &'a Store) -> Self {
        Self::Store(store)
    }
}

impl<'a> From<&'a mut Tx> for Db<'a> {
    fn from(tx: &'a mut Tx) -> Self {
        Self::Tx(tx)
    }
}

#[derive(Default)]
pub(crate) struct Response {
    rows: Vec<Row>,
    changed: u64,
    bytes: usize,
}

impl Response {
    /// Takes in a statement's counts of changed rows, and its rows up to the one that passes `max_bytes`.
    async fn read<R>(
        &mut self,
        mut results: impl Stream<Item = sqlx::Result<Either<u64, R>>> + Unpin,
        convert: fn(&R) -> sqlx::Result<Row>,
        max_bytes: usize,
    ) -> sqlx::Result<()> {
        while let Some(result) = results.try_next().await? {
            match result {
                Either::Left(changed) => self.changed += changed,
                // A connection is reused only after a complete answer.
                Either::Right(_) if self.bytes > max_bytes => {}
                Either::Right(row) => {
                    let row = convert(&row)?;
                    self.bytes += row.bytes();
                    self.rows.push(row);
                }
            }
        }
        Ok(())
    }
}

impl Sql {
    pub fn bind(self, param: impl Param) -> Self {
        self.push(param.value())
    }

    /// Binds a list for `{in $n}`.
    pub fn ids(self, ids: impl IntoIterator<Item = i64>) -> Self {
        self.push(Value::Ints(ids.into_iter().collect()))
    }

    fn push(mut self, value: Value) -> Self {
        match &mut self.params {
            Params::One(values) => values.push(value),
            Params::Each(_) => panic!("a statement with rows takes no other parameters"),
        }
        self
    }

    /// The rows of `{each ..}`, which are the statement's only parameters. With none, nothing is sent.
    /// They may go in several statements, so write inside a transaction.
    pub fn each(self, rows: impl IntoIterator<Item = Vec<Value>>) -> Self {
        Self { params: Params::Each(rows.into_iter().collect()), ..self }
    }

    /// The first rows, up to the one that takes them past `bytes`, and whether there was such a row.
    pub fn first<'a>(self, bytes: usize, db: impl Into<Db<'a>>) -> BoxFuture<'a, Result<(Vec<Row>, bool)>> {
        Self { max_bytes: bytes, ..self }
            .send(db.into(), move |response| Ok((response.rows, response.bytes > bytes)))
    }

    /// Replaces the default of 30 seconds.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Returns the number of rows changed.
    pub fn run<'a>(self, db: impl Into<Db<'a>>) -> BoxFuture<'a, Result<u64>> {
        self.send(db.into(), |response| Ok(response.changed))
    }

    pub fn all<'a>(self, db: impl Into<Db<'a>>) -> BoxFuture<'a, Result<Vec<Row>>> {
        self.send(db.into(), |response| Ok(response.rows))
    }

    pub fn optional<'a>(self, db: impl Into<Db<'a>>) -> BoxFuture<'a, Result<Option<Row>>> {
        self.send(db.into(), |response| Ok(response.rows.into_iter().next()))
    }

    pub fn one<'a>(self, db: impl Into<Db<'a>>) -> BoxFuture<'a, Result<Row>> {
        let missing = || Error::Data("a row that must exist is missing".into());
        self.send(db.into(), move |response| response.rows.into_iter().next().ok_or_else(missing))
    }

    fn send<'a, T>(
        self,
        db: Db<'a>,
        shape: impl FnOnce(Response) -> Result<T> + Send + 'a,
    ) -> BoxFuture<'a, Result<T>> {
        Box::pin(async move {
            shape(match db {
                _ if matches!(&self.params, Params::Each(rows) if rows.is_empty()) => Response::default(),
                Db::Store(store) => store.pool.execute(self).await?,
                Db::Tx(tx) => tx.execute(self).await?,
            })
        })
    }

    pub(crate) fn only_reads(&self) -> bool {
        self.text.trim_start().starts_with("SELECT")
    }

    pub(crate) async fn on_postgres(self, connection: &mut PgConnection) -> sqlx::Result<Response> {
        let (mut response, mut params) = (Response::default(), Some(self.params));
        while let Some(unsent) = params.take() {
            let mut arguments = PgArguments::default();
            match unsent {
                Params::One(values) => values.into_iter().try_for_each(|value| match value {
                    Value::Int(value) => arguments.add(value),
                    Value::Bool(value) => arguments.add(value),
                    Value::Text(value) => arguments.add(value),
                    Value::Bytes(value) => arguments.add(value),
                    Value::Ints(values) => arguments.add(values),
                }),
                Params::Each(mut rows) => {
                    let mut bytes = 0;
                    let is_past = |row: &Vec<Value>| {
                        let was_full = bytes >= STATEMENT_BYTES;
                        bytes += row.iter().map(Value::bytes).sum::<usize>();
                        was_full
                    };
                    params = rows.iter().position(is_past).map(|first| Params::Each(rows.split_off(first)));
                    add_arrays(&mut arguments, rows)
                }
            }
            .map_err(sqlx::Error::Encode)?;
            let query = sqlx::query_with(AssertSqlSafe(expand(&self.text, Backend::Postgres, 0)), arguments);
            let results = connection.fetch_many(query).map_ok(|it| it.map_left(|done| done.rows_affected()));
            response.read(results, Row::from_postgres, self.max_bytes).await?;
        }
        Ok(response)
    }

    pub(crate) async fn on_sqlite(self, connection: &mut SqliteConnection) -> sqlx::Result<Response> {
        let mut response = Response::default();
        let mut rows = match self.params {
            Params::One(values) => vec![values].into_iter(),
            Params::Each(rows) => rows.into_iter(),
        };
        // Only a few sizes, so that each is prepared once.
        while let Some(count) = [64, 8, 1].into_iter().find(|count| *count <= rows.len()) {
            let mut arguments = SqliteArguments::default();
            for value in rows.by_ref().take(count).flatten() {
                match value {
                    Value::Int(value) => arguments.add(value),
                    Value::Bool(value) => arguments.add(value),
                    Value::Text(value) => arguments.add(value),
                    Value::Bytes(value) => arguments.add(value),
                    Value::Ints(values) => arguments.add(serde_json::Value::from(values).to_string()),
                }
                .map_err(sqlx::Error::Encode)?;
            }
            let query =
                sqlx::query_with(AssertSqlSafe(expand(&self.text, Backend::Sqlite, count)), arguments);
            let results = connection.fetch_many(query).map_ok(|it| it.map_left(|done| done.rows_affected()));
            response.read(results, Row::from_sqlite, self.max_bytes).await?;
        }
        Ok(response)
    }
}

/// Binds one array for each column.
fn add_arrays(arguments: &mut PgArguments, rows: Vec<Vec<Value>>) -> Result<(), sqlx::error::BoxDynError> {
    let mut rows: Vec<_> = rows.into_iter().map(Vec::into_iter).collect();
    loop {
        let column: Vec<Value> = rows.iter_mut().filter_map(Iterator::next).collect();
        macro_rules! array {
            ($variant:ident) => {{
                let cell = |value| match value {
                    Value::$variant(cell) => Ok(cell),
                    _ => Err("a column has values of two types"),
                };
                arguments.add(column.into_iter().map(cell).collect::<Result<Vec<_>, _>>()?)?
            }};
        }
        match column.first() {
            None => return Ok(()),
            Some(Value::Int(_)) => array!(Int),
            Some(Value::Bool(_)) => array!(Bool),
            Some(Value::Text(_)) => array!(Text),
            Some(Value::Bytes(_)) => array!(Bytes),
            Some(Value::Ints(_)) => return Err("a row cannot hold a list".into()),
        }
    }
}

/// Spells out the braces. `rows` is how many rows of `{each ..}` SQLite is about to get.
fn expand(mut text: &str, backend: Backend, rows: usize) -> String {
    let mut expanded = String::with_capacity(text.len() + 64);
    while let Some((before, rest)) = text.split_once('{')
        && let Some((inside, after)) = rest.split_once('}')
    {
        expanded += before;
        expanded += &match (inside.split_once(char::is_whitespace).unwrap_or((inside, "")), backend) {
            (("now", _), Backend::Postgres) => {
                "(extract(epoch FROM clock_timestamp()) * 1000)::bigint".into()
            }
            (("now", _), Backend::Sqlite) => "CAST(unixepoch('subsec') * 1000 AS INTEGER)".into(),
            (("for", lock), Backend::Postgres) => format!("FOR {lock}"),
            (("for", _), Backend::Sqlite) => String::new(),
            (("in", list), Backend::Postgres) => format!("= ANY({list})"),
            (("in", list), Backend::Sqlite) => format!("IN (SELECT value FROM json_each({list}))"),
            (("each", names), Backend::Postgres) => {
                format!("unnest({}) AS item({names})", list(names, |number, _| format!("${number}")))
            }
            (("each", names), Backend::Sqlite) => {
                let columns = list(names, |number, name| format!("column{number} AS {name}"));
                let values = vec![list(names, |_, _| "?".into()); rows].join("), (");
                format!("(SELECT {columns} FROM (VALUES ({values}))) AS item")
            }
            _ => format!("{{{inside}}}"),
        };
        text = after;
    }
    expanded + text
}

fn list(names: &str, spell: impl Fn(usize, &str) -> String) -> String {
    names.split(',').zip(1..).map(|(name, number)| spell(number, name.trim())).collect::<Vec<_>>().join(", ")
}
