//! A database that answers and is of no use all the same: it refuses writes, or is not the one we opened.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use crate::sql::sql;
use crate::{Backend, Error, Result, Store, metrics};

/// How long a refusal counts. A write that passes says nothing, since a full disk takes some and not others.
/// Refused writes are tried again every few seconds, so one that lasts is never forgotten.
const REMEMBERED: Duration = Duration::from_secs(8);
const CHECK_EVERY: Duration = Duration::from_secs(1);
const WARN_EVERY: Duration = Duration::from_secs(60);

/// Why a database that can be reached does not take writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    Full,
    ReadOnly,
    /// Our role lacks a right.
    Denied,
    /// An I/O error, or damaged data.
    Broken,
}

impl Refusal {
    pub const ALL: [Self; 4] = [Self::Full, Self::ReadOnly, Self::Denied, Self::Broken];

    /// For the metric's label, the log and the table `meta`.
    pub fn label(self) -> &'static str {
        match self {
            Self::Full => "full",
            Self::ReadOnly => "read_only",
            Self::Denied => "denied",
            Self::Broken => "broken",
        }
    }

    /// What follows "the database".
    pub fn describe(self) -> &'static str {
        match self {
            Self::Full => "is full",
            Self::ReadOnly => "is read-only",
            Self::Denied => "denies Tiphys a right",
            Self::Broken => "reports I/O errors or damaged data",
        }
    }

    pub(crate) fn of(error: &sqlx::Error) -> Option<Self> {
        let cause = error.as_database_error()?;
        let code = cause.code()?;
        if cause.try_downcast_ref::<sqlx::sqlite::SqliteError>().is_some() {
            // The low byte of an extended result code is the primary one.
            return match code.parse::<u32>().ok()? & 0xff {
                13 => Some(Self::Full),
                8 => Some(Self::ReadOnly),
                10 | 11 => Some(Self::Broken),
                _ => None,
            };
        }
        match &*code {
            "53100" => Some(Self::Full),
            "25006" => Some(Self::ReadOnly),
            // Out of transaction ids until it is vacuumed. The code is also that of a value that is too large.
            "54000" if cause.message().contains("wraparound") => Some(Self::ReadOnly),
            "42501" => Some(Self::Denied),
            "58030" | "XX001" | "XX002" => Some(Self::Broken),
            _ => None,
        }
    }
}

#[derive(Clone)]
struct Refused {
    refusal: Refusal,
    /// The database's own words.
    cause: String,
    at: Instant,
}

/// What all the connections of one process have learnt.
#[derive(Default)]
pub(crate) struct Health {
    /// The id of the database, once it has been migrated.
    pub database: OnceLock<String>,
    replaced: AtomicBool,
    refused: Mutex<Option<Refused>>,
    /// The latest check found that some server's writes are refused.
    refusing: AtomicBool,
}

impl Health {
    pub fn note(&self, error: &sqlx::Error) {
        if let Some(refusal) = Refusal::of(error) {
            *self.refused() = Some(Refused { refusal, cause: error.to_string(), at: Instant::now() });
        }
    }

    pub fn is_refusing(&self) -> bool {
        self.refusing.load(Ordering::Relaxed) || self.recent().is_some()
    }

    /// Takes the id that the database gives for itself, or `None` if it has no tables of ours.
    pub fn identify(&self, database: Option<&String>) {
        if database != self.database.get() {
            self.replaced.store(true, Ordering::Relaxed);
        }
    }

    /// Epochs and ids start again in a new database, so ours could pass there for somebody else's.
    pub fn ensure_same_database(&self) -> Result<()> {
        match self.replaced.load(Ordering::Relaxed) {
            true => Err(Error::Unavailable("it was replaced since this server started".into())),
            false => Ok(()),
        }
    }

    fn recent(&self) -> Option<Refused> {
        self.refused().clone().filter(|refused| refused.at.elapsed() < REMEMBERED)
    }

    fn refused(&self) -> MutexGuard<'_, Option<Refused>> {
        self.refused.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Whether the database is of use.
#[derive(Clone, Copy, Debug)]
pub struct HealthCheck<'a> {
    pub(crate) store: &'a Store,
}

impl HealthCheck<'_> {
    /// Why writes are refused at present, to this server or to any other.
    pub async fn refusal(self) -> Result<Option<Refusal>> {
        let read_only = match self.store.backend() {
            Backend::Postgres => "current_setting('transaction_read_only')",
            Backend::Sqlite => "'off'",
        };
        let query = sql(format!(
            "SELECT database_id, {read_only}, CASE WHEN refused_at > {{now}} - $1 THEN refusal END FROM meta"
        ));
        let row = query.bind(REMEMBERED.as_millis() as i64).one(self.store).await?;
        let health = &self.store.pool.health;
        health.identify(Some(&row.get(0)?));
        health.ensure_same_database()?;
        let read_only = row.get::<String>(1)? == "on";
        if read_only {
            // A session keeps the setting, and a demoted primary its connections, so only new ones can tell more.
            self.store.pool.close_idle();
        }
        let told: Option<String> = row.get(2)?;
        let told = Refusal::ALL.into_iter().find(|refusal| told.as_deref() == Some(refusal.label()));
        Ok(read_only.then_some(Refusal::ReadOnly).or(self.own_refusal()).or(told))
    }

    /// Why one of this process's writes was refused a moment ago.
    pub fn own_refusal(self) -> Option<Refusal> {
        self.store.pool.health.recent().map(|refused| refused.refusal)
    }

    /// Reports refusals in the log, in the metrics and to the other servers. Returns when the database has
    /// been replaced, after which no statement of this process reaches it.
    pub async fn monitor(self) {
        let health = &self.store.pool.health;
        let mut warned: Option<(Refusal, Instant)> = None;
        while health.ensure_same_database().is_ok() {
            let (own, found) = (health.recent(), self.refusal().await);
            // Outages are reported by those who wait for them.
            let refusal = found.clone().unwrap_or(self.own_refusal());
            health.refusing.store(refusal.is_some(), Ordering::Relaxed);
            metrics::refusing(refusal);
            match (refusal, warned) {
                (Some(now), Some((before, at))) if now == before && at.elapsed() < WARN_EVERY => {}
                (Some(now), _) => {
                    let cause = own.as_ref().map(|own| own.cause.as_str());
                    tracing::warn!(
                        reason = now.label(),
                        cause,
                        "the database {}: workflows wait",
                        now.describe()
                    );
                    warned = Some((now, Instant::now()));
                }
                (None, Some(_)) if found.is_ok() => {
                    tracing::info!("the database takes writes again");
                    warned = None;
                }
                (None, _) => {}
            }
            if let Some(own) = own {
                let tell = sql("UPDATE meta SET refusal = $1, refused_at = {now} - $2");
                // If this is refused too, so are the leader's renewals, and each server sees it for itself.
                _ = tell
                    .bind(own.refusal.label())
                    .bind(own.at.elapsed().as_millis() as i64)
                    .run(self.store)
                    .await;
            }
            tokio::time::sleep(CHECK_EVERY).await;
        }
    }
}
