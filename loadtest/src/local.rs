//! `tiphys run` with simulated pods and a PostgreSQL of its own: Tiphys with no API server to wait for.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::postgres::{Durability, Postgres};
use crate::process::{Process, Scratch};
use crate::stack::clear_settings;

/// A state folder and a database, which each [`Self::start`] carries on with.
pub struct Local {
    tiphys: PathBuf,
    database_url: String,
    postgres: Postgres,
    scratch: Scratch,
}

impl Local {
    pub fn new(tiphys: &Path, manifest: &str) -> Result<Self> {
        let (postgres, scratch) = (Postgres::start_with(Durability::Disk)?, Scratch::on_disk("local")?);
        fs::write(scratch.path().join("manifest.yaml"), manifest)?;
        Ok(Self {
            tiphys: tiphys.canonicalize()?,
            database_url: postgres.create_database()?,
            postgres,
            scratch,
        })
    }

    /// Its output replaces that of the last.
    pub fn start(&self, flags: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Result<Process> {
        let mut command = Command::new(&self.tiphys);
        clear_settings(&mut command);
        command.current_dir(self.scratch.path());
        command.args(["run", "manifest.yaml", "--runtime=simulated", "--state=state"]);
        command.args(["--database-url", &self.database_url]).args(flags);
        fs::write(self.log(), "")?;
        Process::spawn(&mut command, &self.log())
    }

    pub fn log(&self) -> PathBuf {
        self.scratch.path().join("log")
    }

    pub fn postgres(&self) -> &Postgres {
        &self.postgres
    }

    /// The result of a query for one number.
    pub fn count(&self, query: &str) -> Result<usize> {
        self.postgres.sql(&self.database_url, query)?.parse().with_context(|| query.to_owned())
    }

    /// From the simulated runtime's journals.
    pub fn pods_created(&self) -> Result<usize> {
        let mut created = 0;
        for journal in fs::read_dir(self.scratch.path().join("state/simulated"))? {
            created += fs::read_to_string(journal?.path())?.matches(r#"{"Created":"#).count();
        }
        Ok(created)
    }
}
