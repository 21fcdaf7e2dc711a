//! Reads a database URL, and keeps what is secret in it out of logs and errors.

use std::time::Duration;

use sqlx::ConnectOptions;
use sqlx::postgres::PgConnectOptions;
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqliteSynchronous};
use tracing::subscriber::NoSubscriber;

use crate::pool::{TIMEOUT, Target};
use crate::{Error, Result};

/// Those that sqlx reads, besides `options[NAME]`.
const PARAMETERS: &str = "application_name dbname host hostaddr options password port ssl-ca ssl-cert ssl-key \
    ssl-mode ssl-root-cert sslcert sslkey sslmode sslrootcert statement-cache-capacity user";

pub(crate) fn target(url: &str) -> Result<Target> {
    let invalid = |cause: sqlx::Error| Error::Setup(format!("invalid database URL: {cause}"));
    match url.split_once(':') {
        Some(("postgres" | "postgresql", _)) => {
            // sqlx would log each parameter that it does not know with its value, such as an `sslpassword`,
            // and a whole line of a password file that it cannot read.
            let parsed = tracing::subscriber::with_default(NoSubscriber::new(), || url.parse());
            let mut options: PgConnectOptions = parsed.map_err(invalid)?;
            for name in unknown_parameters(url) {
                tracing::warn!(name, "ignoring a parameter of the database URL");
            }
            if options.get_application_name().is_none() {
                options = options.application_name("tiphys");
            }
            Ok(Target::Postgres(Box::new(options.disable_statement_logging())))
        }
        Some(("sqlite", _)) => {
            let options: SqliteConnectOptions = url.parse().map_err(invalid)?;
            let file = options.get_filename();
            if file.parent().is_some_and(|folder| folder != "" && !folder.is_dir()) || file.is_dir() {
                return Err(Error::Setup(format!("cannot make a database file at {}", file.display())));
            }
            // NORMAL keeps every commit through the death of a process, though not of the machine.
            let options = options
                .create_if_missing(true)
                .journal_mode(SqliteJournalMode::Wal)
                .synchronous(SqliteSynchronous::Normal)
                .busy_timeout(TIMEOUT - Duration::from_secs(5))
                .statement_cache_capacity(256);
            Ok(Target::Sqlite(Box::new(options.disable_statement_logging())))
        }
        _ => Err(Error::Setup("the database URL must start with postgres:// or sqlite://".into())),
    }
}

/// What does not look like a name may be the rest of a password that was not escaped, and is left out.
fn unknown_parameters(url: &str) -> impl Iterator<Item = &str> {
    let query = url.split_once('?').unwrap_or_default().1;
    let names = query.split('&').filter_map(|pair| Some(pair.split_once('=')?.0));
    names
        .filter(|name| name.bytes().all(|byte| byte.is_ascii_alphabetic() || b"_-".contains(&byte)))
        .filter(|name| !PARAMETERS.split(' ').any(|known| known == *name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_names_of_unknown_parameters_are_told() {
        let url =
            "postgres://u@h/d?sslmode=require&sslpassword=a&b&c1=d&options[x]=y&ssl-mode=require&sslmod=x";
        assert_eq!(Vec::from_iter(unknown_parameters(url)), ["sslpassword", "sslmod"]);
    }
}
