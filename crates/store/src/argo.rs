//! The tables of an Argo installation's own PostgreSQL that Argo Server shows and edits: its archive, and the sizes
//! of its semaphores. Their schema is Argo's, and is never changed here.

use std::time::Duration;

use serde_json::{Value, json};
use sqlx::postgres::{PgArguments, PgConnectOptions, PgPool, PgPoolOptions};
use sqlx::query::Query;
use sqlx::{AssertSqlSafe, ConnectOptions, Postgres, Row, SqlSafeStr};
use tiphys_model::Time;

use crate::{Error, Result};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// For one transaction, which may carry tens of megabytes of nodes.
const TIMEOUT: Duration = Duration::from_secs(60);
/// `jsonb` cannot hold U+0000. Argo Server turns this back into it.
const NUL: &str = "ARGO_POSTGRES_NULL_REPLACEMENT";

pub struct Login<'a> {
    pub host: &'a str,
    pub port: u16,
    pub database: &'a str,
    pub user: &'a str,
    pub password: &'a str,
    pub ssl_mode: &'a str,
}

/// Whose rows of the archive are meant. Several controllers may share one database.
pub struct Owner<'a> {
    pub cluster: &'a str,
    /// Empty if there is none.
    pub instance_id: &'a str,
    /// `None` for all.
    pub namespace: Option<&'a str>,
}

/// Clones share their connections, which are opened when they are needed.
#[derive(Clone)]
pub struct ArgoTables(PgPool);

impl ArgoTables {
    pub fn new(Login { host, port, database, user, password, ssl_mode }: Login) -> Result<Self> {
        let options = PgConnectOptions::new_without_pgpass()
            .host(host)
            .port(port)
            .database(database)
            .username(user)
            .password(password)
            .ssl_mode(ssl_mode.parse().map_err(|_| Error::Setup(format!("unknown sslMode {ssl_mode}")))?)
            .application_name("tiphys")
            .extra_float_digits(None)
            .disable_statement_logging();
        let pool = PgPoolOptions::new().max_connections(2).acquire_timeout(CONNECT_TIMEOUT);
        Ok(Self(pool.connect_lazy_with(options)))
    }

    /// Stores a finished Workflow, unless a later end of it is there. `nodes` is the JSON of its
    /// `status.nodes`, if it does not have them itself.
    pub async fn archive(&self, owner: &Owner<'_>, workflow: &Value, nodes: Option<&str>) -> Result<()> {
        let (metadata, status) = (&workflow["metadata"], &workflow["status"]);
        let time = |field| status[field].as_str().or(metadata["creationTimestamp"].as_str());
        // By name, so that a column that an older Argo lacks is passed over.
        let columns = json!({
            "clustername": owner.cluster,
            "instanceid": owner.instance_id,
            "uid": metadata["uid"],
            "name": metadata["name"],
            "namespace": metadata["namespace"],
            "phase": status["phase"],
            "creationtimestamp": metadata["creationTimestamp"],
            "startedat": time("startedAt"),
            "finishedat": time("finishedAt"),
        });
        let earlier = statement(
            "DELETE FROM argo_archived_workflows
             WHERE clustername = $1 AND uid = $2 AND finishedat <= $3::timestamp",
        );
        let earlier = earlier.bind(owner.cluster).bind(metadata["uid"].as_str()).bind(time("finishedAt"));
        let insert = statement(
            "WITH stored AS (
               INSERT INTO argo_archived_workflows
               SELECT * FROM jsonb_populate_record(NULL::argo_archived_workflows, $1::jsonb || jsonb_build_object(
                 'workflow', coalesce(jsonb_set($2::jsonb, '{status,nodes}', $3::jsonb), $2::jsonb)))
               ON CONFLICT DO NOTHING
               RETURNING clustername, uid)
             INSERT INTO argo_archived_workflows_labels (clustername, uid, name, value)
             SELECT clustername, uid, key, value FROM stored, jsonb_each_text($4::jsonb)",
        );
        let insert = insert
            .bind(columns.to_string())
            .bind(without_nul(&workflow.to_string()))
            .bind(nodes.map(without_nul))
            .bind(metadata["labels"].to_string());
        in_time(async {
            let mut tx = self.0.begin().await?;
            earlier.execute(&mut *tx).await?;
            insert.execute(&mut *tx).await?;
            tx.commit().await
        })
        .await
    }

    /// Deletes up to `most` Workflows that finished before that time, and says how many.
    pub async fn forget(&self, owner: &Owner<'_>, before: Time, most: u32) -> Result<u64> {
        let delete = statement(
            "DELETE FROM argo_archived_workflows WHERE clustername = $1 AND uid IN (
               SELECT uid FROM argo_archived_workflows
               WHERE clustername = $1 AND instanceid = $2 AND namespace = coalesce($3, namespace)
                 AND finishedat < to_timestamp($4) AT TIME ZONE 'UTC'
               LIMIT $5)",
        );
        let delete = delete.bind(owner.cluster).bind(owner.instance_id).bind(owner.namespace);
        let delete = delete.bind(before.as_secs().max(0)).bind(i64::from(most));
        in_time(async {
            let mut tx = self.0.begin().await?;
            let deleted = delete.execute(&mut *tx).await?.rows_affected();
            tx.commit().await.map(|()| deleted)
        })
        .await
    }

    /// `table` may have its schema before a dot.
    pub async fn semaphore_size(&self, table: &str, namespace: &str, name: &str) -> Result<Option<i32>> {
        let table = table.replace('"', r#""""#).replace('.', r#"".""#);
        let select = statement(AssertSqlSafe(format!(r#"SELECT sizelimit FROM "{table}" WHERE name = $1"#)));
        let select = select.bind(format!("{namespace}/{name}"));
        in_time(async {
            let mut tx = self.0.begin().await?;
            let row = select.fetch_optional(&mut *tx).await?;
            tx.commit().await?;
            row.map_or(Ok(None), |row| row.try_get(0))
        })
        .await
    }
}

/// Argo works behind a pooler in transaction mode. So each statement has no name, and runs in a transaction.
fn statement<'q>(text: impl SqlSafeStr) -> Query<'q, Postgres, PgArguments> {
    sqlx::query(text).persistent(false)
}

async fn in_time<T>(work: impl Future<Output = sqlx::Result<T>>) -> Result<T> {
    let late = |_| Error::Unavailable(format!("no answer in {} s", TIMEOUT.as_secs()));
    tokio::time::timeout(TIMEOUT, work).await.map_err(late)?.map_err(|error| match Error::from(error) {
        // Its advice on TLS is for our own database's URL.
        Error::Unavailable(cause) => Error::Unavailable(cause.replace(crate::error::TLS_ADVICE, "")),
        other => other,
    })
}

/// An escaped backslash before `u0000` is ordinary text.
fn without_nul(json: &str) -> String {
    json.split(r"\\").map(|part| part.replace(r"\u0000", NUL)).collect::<Vec<_>>().join(r"\\")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_real_nul_is_replaced() {
        let stored = without_nul(&json!(["a\0b", r"\u0000", "\\\0"]).to_string());
        let expected = json!([format!("a{NUL}b"), r"\u0000", format!("\\{NUL}")]);
        assert_eq!(serde_json::from_str::<Value>(&stored).unwrap(), expected);
    }
}
