//! A real PostgreSQL server on loopback, in a temporary folder.
//!
//! Every method blocks, so that it works in a static's initializer and in any runtime.
//!
//! ```no_run
//! use tiphys_loadtest::postgres::Postgres;
//!
//! let Some(postgres) = Postgres::shared() else { return };
//! let url = postgres.create_database().unwrap();
//! ```

use std::net::SocketAddr;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, MutexGuard, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result};

use crate::ports::Port;
use crate::process::{self, Process, Scratch, Signal};
use crate::runtime::lock;
use crate::tools;

const NOBODY: u32 = 65534;

/// Whether commits wait for the disk. Both kinds keep every commit through [`Postgres::kill`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Durability {
    /// On tmpfs, without `fsync`: for tests.
    Memory,
    /// PostgreSQL's defaults, on disk: for benchmarks.
    Disk,
}

/// PostgreSQL refuses to run as root.
#[derive(Clone, Copy, Debug)]
enum Identity {
    Ours,
    Nobody,
    /// `nobody` in a user namespace, for programs in a folder that only root can enter.
    MappedNobody,
}

/// Stops when dropped, or when this process dies.
#[derive(Debug)]
pub struct Postgres {
    server: Mutex<Option<Process>>,
    bin: PathBuf,
    identity: Identity,
    durability: Durability,
    port: Port,
    databases: AtomicU32,
    scratch: Scratch,
}

impl Postgres {
    /// One server for all the tests of this process that do not kill it. `None` skips the test.
    pub fn shared() -> Option<&'static Self> {
        static SHARED: OnceLock<Postgres> = OnceLock::new();
        tools::require("initdb")?;
        Some(SHARED.get_or_init(|| Self::start().expect("PostgreSQL starts")))
    }

    /// A server for this test alone. `None` skips the test.
    pub fn for_test() -> Option<Self> {
        tools::require("initdb")?;
        Some(Self::start().expect("PostgreSQL starts"))
    }

    pub fn start() -> Result<Self> {
        Self::start_with(Durability::Memory)
    }

    pub fn start_with(durability: Durability) -> Result<Self> {
        let initdb = tools::locate("initdb")?.canonicalize()?;
        let identity = if !nix::unistd::geteuid().is_root() {
            Identity::Ours
        } else if tools::output(Command::new(&initdb).arg("--version").uid(NOBODY).gid(NOBODY)).is_ok() {
            Identity::Nobody
        } else {
            Identity::MappedNobody
        };
        let scratch = match durability {
            Durability::Memory => Scratch::in_memory("postgres")?,
            Durability::Disk => Scratch::on_disk("postgres")?,
        };
        if let Identity::Nobody = identity {
            std::os::unix::fs::chown(scratch.path(), Some(NOBODY), Some(NOBODY))?;
        }
        let postgres = Self {
            server: Mutex::new(None),
            bin: initdb.parent().context("initdb is in no folder")?.to_owned(),
            identity,
            durability,
            port: Port::reserve()?,
            databases: AtomicU32::new(0),
            scratch,
        };
        let flags = "--pgdata=data --username=postgres --auth=trust --encoding=UTF8 --no-locale --no-sync";
        tools::output(postgres.server_command("initdb").args(flags.split(' ')))?;
        postgres.restart()?;
        Ok(postgres)
    }

    pub fn address(&self) -> SocketAddr {
        self.port.address()
    }

    /// The URL of the default database, as its superuser.
    pub fn url(&self) -> String {
        self.url_of("postgres")
    }

    fn url_of(&self, database: &str) -> String {
        format!("postgres://postgres@{}/{database}", self.address())
    }

    /// Makes a new, empty database and returns its URL.
    pub fn create_database(&self) -> Result<String> {
        let name = format!("test_{}", self.databases.fetch_add(1, Ordering::Relaxed));
        self.sql(&self.url(), &format!("CREATE DATABASE {name}"))?;
        Ok(self.url_of(&name))
    }

    /// Runs a statement through `psql`. Each row is a line, with `|` between its columns.
    pub fn sql(&self, url: &str, statement: &str) -> Result<String> {
        let mut psql = Command::new(self.bin.join("psql"));
        psql.args(["--no-psqlrc", "--no-align", "--tuples-only", "--dbname", url, "--command", statement]);
        Ok(tools::output(&mut psql)?.trim_end().to_owned())
    }

    /// The database as a script for [`Self::restore`].
    pub fn dump(&self, url: &str) -> Result<String> {
        let script = tools::output(Command::new(self.bin.join("pg_dump")).args(["--no-owner", url]))?;
        // Older servers and clients do not know these.
        let is_new = |line: &&str| {
            ["SET transaction_", "\\restrict", "\\unrestrict"].iter().any(|it| line.starts_with(it))
        };
        Ok(script.split_inclusive('\n').filter(|line| !is_new(line)).collect())
    }

    /// Makes a new database from a script, and returns its URL.
    pub fn restore(&self, script: &Path) -> Result<String> {
        let (url, mut psql) = (self.create_database()?, Command::new(self.bin.join("psql")));
        psql.args(["--no-psqlrc", "--set=ON_ERROR_STOP=1", "--dbname", &url, "--file"]).arg(script);
        tools::output(&mut psql).map(|_| url)
    }

    /// `kill -9` of the server and all its sessions.
    pub fn kill(&self) {
        let Some(mut server) = self.server().take() else { return };
        if server.exit_status().is_none() {
            // Paused, it neither starts sessions nor reaps them, so the ids below stay theirs.
            server.signal(Signal::SIGSTOP);
            for session in process::children(server.id()) {
                process::send(session, Signal::SIGKILL);
            }
            server.kill();
        }
    }

    /// Kills the server if it runs, then starts it on the same port and data, and waits for its recovery.
    pub fn restart(&self) -> Result<()> {
        self.kill();
        // It refuses to start while a killed session still holds the old shared memory.
        let mut started = self.launch();
        for _ in 0..5 {
            if started.is_ok() {
                break;
            }
            std::thread::sleep(Duration::from_secs(1));
            started = self.launch();
        }
        *self.server() = Some(started.context("starting PostgreSQL")?);
        Ok(())
    }

    /// The id of the server's main process, while it runs.
    pub fn process_id(&self) -> Option<u32> {
        self.server().as_ref().map(Process::id)
    }

    pub fn log(&self) -> PathBuf {
        self.scratch.path().join("postgres.log")
    }

    fn launch(&self) -> Result<Process> {
        let port = self.port.number().to_string();
        let mut command = self.server_command("postgres");
        command.args(["-D", "data", "-h", "127.0.0.1", "-p", &port, "--unix_socket_directories="]);
        // Many tests share one server, and `mmap` keeps a killed server's segments inside its folder.
        command.args(["--max_connections=500", "--dynamic_shared_memory_type=mmap"]);
        if self.durability == Durability::Memory {
            command.args(["--fsync=off", "--full_page_writes=off"]);
        }
        let mut server = Process::spawn_ended_by(&mut command, &self.log(), Signal::SIGQUIT)?;
        server.wait_until_ready(|| {
            std::net::TcpStream::connect(self.address())?;
            self.sql(&self.url(), "SELECT 1").map(drop)
        })?;
        Ok(server)
    }

    fn server_command(&self, program: &str) -> Command {
        let program = self.bin.join(program);
        let mut command = Command::new(&program);
        match self.identity {
            Identity::Ours => {}
            Identity::Nobody => {
                command.uid(NOBODY).gid(NOBODY);
            }
            Identity::MappedNobody => {
                command = Command::new("unshare");
                command.args([format!("--map-user={NOBODY}"), format!("--map-group={NOBODY}")]).arg(program);
            }
        }
        command.current_dir(self.scratch.path());
        command
    }

    fn server(&self) -> MutexGuard<'_, Option<Process>> {
        lock(&self.server)
    }
}
