//! The leader's lease, the fence on its writes, and the moving of slots.

use std::time::Duration;

use tiphys_model::{Epoch, Slot};

use crate::sql::sql;
use crate::{Backend, Error, Result, Store, Tx, chores, commands, control, crashes, runs, values};

/// Longer than a healthy commit holds its locks, and short beside a lease.
const PATIENCE: Duration = Duration::from_secs(1);

/// The right to write as the leader, for as long as nobody has taken a later epoch.
#[derive(Clone, Debug)]
pub struct Leader {
    pub(crate) store: Store,
    epoch: Epoch,
}

/// A slot as the leader sees it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SlotOwner {
    pub slot: Slot,
    pub owner: Option<String>,
    pub epoch: Epoch,
}

/// Who leads, and who owns each slot.
#[derive(Clone, Copy, Debug)]
pub struct Leases<'a> {
    pub(crate) store: &'a Store,
}

impl Leases<'_> {
    /// Takes the leadership if its lease has lapsed, or if `holder` has it from a try that was in doubt.
    pub async fn try_lead(self, holder: &str, url: &str, lease: Duration) -> Result<Option<Leader>> {
        // Standbys ask often, and on SQLite even an update of nothing takes the one write lock.
        let vacant = sql("SELECT 1 FROM leader WHERE expires_at <= {now} OR holder = $1").bind(holder);
        if vacant.optional(self.store).await?.is_none() {
            return Ok(None);
        }
        let take = sql("UPDATE leader SET holder = $1, url = $2, epoch = epoch + 1, expires_at = {now} + $3
             WHERE expires_at <= {now} OR holder = $1 RETURNING epoch");
        let take = take.bind(holder).bind(url).bind(millis(lease)).optional(self.store);
        let row = self.insisting("UPDATE leader", take).await?;
        row.map(|row| Ok(Leader { store: self.store.clone(), epoch: row.get(0)? })).transpose()
    }

    /// Fences the leader and every worker, so that nobody waits for their leases. For a caller that
    /// knows them to be dead.
    pub async fn depose_all(self) -> Result<()> {
        let mut tx = self.store.begin().await?;
        sql("UPDATE leader SET holder = NULL, url = NULL, expires_at = 0, epoch = epoch + 1")
            .run(&mut tx)
            .await?;
        sql("UPDATE slots SET owner = NULL, epoch = epoch + 1 WHERE owner IS NOT NULL").run(&mut tx).await?;
        tx.commit().await
    }

    pub async fn slot_owners(self) -> Result<Vec<SlotOwner>> {
        let rows = sql("SELECT slot, owner, epoch FROM slots ORDER BY slot").all(self.store).await?;
        rows.iter()
            .map(|row| Ok(SlotOwner { slot: row.get(0)?, owner: row.get(1)?, epoch: row.get(2)? }))
            .collect()
    }

    /// Awaits a statement that starts with `prefix`, and ends the sessions that keep it waiting. A paused
    /// process can hold a row lock past every timeout of the server's.
    pub(crate) async fn insisting<T>(self, prefix: &str, statement: impl Future<Output = T>) -> T {
        if self.store.backend() == Backend::Sqlite {
            return statement.await;
        }
        let evict = async {
            loop {
                tokio::time::sleep(PATIENCE).await;
                // A rival that runs the same statement only queues, and is spared.
                let end = sql("SELECT pg_terminate_backend(blocker.pid)
                     FROM pg_stat_activity waiter
                     JOIN pg_stat_activity blocker ON blocker.pid = ANY(pg_blocking_pids(waiter.pid))
                     WHERE waiter.datname = current_database() AND starts_with(waiter.query, $1)
                       AND NOT (blocker.state = 'active' AND starts_with(blocker.query, $1))");
                match end.bind(prefix).all(self.store).await {
                    Ok(ended) if ended.is_empty() => {}
                    Ok(ended) => {
                        tracing::warn!(sessions = ended.len(), prefix, "ended blocking database sessions")
                    }
                    Err(error) => tracing::warn!(%error, "cannot end blocking database sessions"),
                }
            }
        };
        tokio::select! {
            result = statement => result,
            never = evict => never,
        }
    }
}

impl Leader {
    pub fn epoch(&self) -> Epoch {
        self.epoch
    }

    pub fn chores(&self) -> chores::ChoreWrites<'_> {
        chores::ChoreWrites { leader: self }
    }

    pub fn commands(&self) -> commands::CommandWrites<'_> {
        commands::CommandWrites { leader: self }
    }

    pub fn control(&self) -> control::Control<'_> {
        control::Control { leader: self }
    }

    pub fn runs(&self) -> runs::RunWrites<'_> {
        runs::RunWrites { leader: self }
    }

    /// A transaction that no successor can overtake. The epoch is a key of its row, so this lock holds
    /// off a takeover and lets renewals pass.
    pub async fn begin(&self) -> Result<Tx> {
        let mut tx = self.store.begin().await?;
        let fence = sql("SELECT 1 FROM leader WHERE epoch = $1 {for key share}").bind(self.epoch);
        fence.optional(&mut tx).await?.ok_or(Error::Fenced)?;
        Ok(tx)
    }

    /// Also renews a lease that has lapsed, as after an outage, if nobody has taken it.
    pub async fn renew(&self, lease: Duration) -> Result<()> {
        let renew = sql("UPDATE leader SET expires_at = {now} + $2 WHERE epoch = $1");
        match renew.bind(self.epoch).bind(millis(lease)).run(&self.store).await? {
            0 => Err(Error::Fenced),
            _ => Ok(()),
        }
    }

    /// Lets a standby take over at once.
    pub async fn resign(&self) -> Result<()> {
        let resign = sql("UPDATE leader SET holder = NULL, url = NULL, expires_at = 0 WHERE epoch = $1");
        resign.bind(self.epoch).run(&self.store).await.map(drop)
    }

    /// Gives slots new owners and epochs, which fences the old owners. `Conflict` unless each new epoch
    /// is the next: a move that was in doubt has landed after all.
    pub async fn move_slots(&self, moves: &[SlotOwner]) -> Result<()> {
        let update =
            sql("UPDATE slots SET owner = item.owner, epoch = item.epoch FROM {each slot, owner, epoch}
             WHERE slots.slot = item.slot AND slots.epoch = item.epoch - 1");
        let update = update.each(moves.iter().map(|to| values![to.slot, to.owner.as_ref(), to.epoch]));
        let mut tx = self.begin().await?;
        if self.store.leases().insisting("UPDATE slots", update.run(&mut tx)).await? != moves.len() as u64 {
            return Err(Error::Conflict);
        }
        crashes::mark_slots(&mut tx, moves.iter().filter(|to| to.owner.is_some()).map(|to| to.slot)).await?;
        tx.commit().await
    }
}

fn millis(duration: Duration) -> i64 {
    duration.as_millis().try_into().unwrap_or(i64::MAX / 2)
}
