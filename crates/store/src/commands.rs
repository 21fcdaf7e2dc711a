//! Users' commands: stored by any replica, and answered by the leader.

use std::time::Duration;

use tiphys_model::{Command, CommandId, Outcome, Run, RunId};

use crate::runs::optional;
use crate::sql::{json, sql};
use crate::{Leader, Result, Store, Tx};

/// Far longer than any caller waits for an outcome.
const KEEP_ANSWERED_MS: i64 = 3_600_000;
const OUTCOME_POLL: Duration = Duration::from_millis(50);

#[derive(Clone, Debug, PartialEq)]
pub struct PendingCommand {
    pub id: CommandId,
    pub run: RunId,
    /// The generation that the caller saw.
    pub generation: u32,
    /// `None` if a later release stored it, and this one cannot read it.
    pub command: Option<Command>,
}

/// Users' commands.
#[derive(Clone, Copy, Debug)]
pub struct Commands<'a> {
    pub(crate) store: &'a Store,
}

impl Commands<'_> {
    /// Stores a command for the run as the caller saw it. The leader refuses it if the run has been
    /// retried since, so a command that is sent twice does no harm.
    pub async fn submit(self, run: &Run, command: &Command) -> Result<CommandId> {
        let insert = sql("INSERT INTO commands (run, generation, command) VALUES ($1, $2, $3) RETURNING id");
        let row = insert.bind(run.id).bind(run.generation).bind(json(command)?).one(self.store).await?;
        Ok(CommandId(row.get(0)?))
    }

    /// `None` until the leader has answered.
    pub async fn outcome(self, id: CommandId) -> Result<Option<Outcome>> {
        let row = sql("SELECT outcome FROM commands WHERE id = $1").bind(id.0).optional(self.store).await?;
        row.map_or(Ok(None), |row| optional(&row, 0))
    }

    /// `None` if the leader has not answered within `patience`. The command then still stands.
    pub async fn await_outcome(self, id: CommandId, patience: Duration) -> Result<Option<Outcome>> {
        let poll = async {
            loop {
                match self.outcome(id).await {
                    Ok(None) => {}
                    Err(error) if error.is_transient() => {}
                    answer => return answer,
                }
                tokio::time::sleep(OUTCOME_POLL).await;
            }
        };
        tokio::time::timeout(patience, poll).await.unwrap_or(Ok(None))
    }

    /// The namespaces and names of the runs that have unanswered commands.
    pub async fn commanded_names(self) -> Result<Vec<(String, String)>> {
        let query =
            sql("SELECT DISTINCT runs.namespace, runs.name FROM commands JOIN runs ON runs.id = commands.run
             WHERE outcome IS NULL");
        query.all(self.store).await?.iter().map(|row| Ok((row.get(0)?, row.get(1)?))).collect()
    }

    /// The unanswered commands for runs under this name, archived ones too, oldest first.
    pub async fn pending(self, namespace: &str, name: &str) -> Result<Vec<PendingCommand>> {
        let query = sql("SELECT commands.id, run, commands.generation, command
             FROM commands JOIN runs ON runs.id = commands.run
             WHERE outcome IS NULL AND runs.namespace = $1 AND runs.name = $2 ORDER BY commands.id");
        let rows = query.bind(namespace).bind(name).all(self.store).await?;
        rows.iter()
            .map(|row| {
                let (id, run, generation) = (CommandId(row.get(0)?), row.get(1)?, row.get(2)?);
                Ok(PendingCommand { id, run, generation, command: row.json(3).ok() })
            })
            .collect()
    }
}

/// The leader's answers to commands.
#[derive(Clone, Copy, Debug)]
pub struct CommandWrites<'a> {
    pub(crate) leader: &'a Leader,
}

impl CommandWrites<'_> {
    pub async fn answer(self, id: CommandId, outcome: &Outcome) -> Result<()> {
        let mut tx = self.leader.begin().await?;
        answer(&mut tx, [id], outcome).await?;
        tx.commit().await
    }
}

pub(crate) async fn answer(
    tx: &mut Tx,
    ids: impl IntoIterator<Item = CommandId>,
    outcome: &Outcome,
) -> Result<()> {
    let ids: Vec<i64> = ids.into_iter().map(|id| id.0).collect();
    if ids.is_empty() {
        return Ok(());
    }
    sql("UPDATE commands SET outcome = $2, answered_at = {now} WHERE id {in $1} AND outcome IS NULL")
        .ids(ids)
        .bind(json(outcome)?)
        .run(&mut *tx)
        .await?;
    sql("DELETE FROM commands WHERE answered_at < {now} - $1").bind(KEEP_ANSWERED_MS).run(tx).await.map(drop)
}
