-- Keep in step with ../postgres, which explains the tables. AUTOINCREMENT keeps ids from being reused.

CREATE TABLE meta (
    id          INTEGER PRIMARY KEY CHECK (id = 1),
    database_id TEXT NOT NULL,
    secret      TEXT NOT NULL
);

CREATE TABLE leader (
    id         INTEGER PRIMARY KEY CHECK (id = 1),
    holder     TEXT,
    url        TEXT,
    epoch      INTEGER NOT NULL DEFAULT 0 UNIQUE,
    expires_at INTEGER NOT NULL DEFAULT 0
);

CREATE TABLE slots (
    slot  INTEGER PRIMARY KEY,
    owner TEXT,
    epoch INTEGER NOT NULL DEFAULT 0
);

CREATE TABLE runs (
    id                 INTEGER PRIMARY KEY AUTOINCREMENT,
    uid                TEXT UNIQUE,
    namespace          TEXT NOT NULL DEFAULT '',
    name               TEXT NOT NULL DEFAULT '',
    generation         INTEGER NOT NULL DEFAULT 0,
    phase              TEXT NOT NULL DEFAULT 'Pending',
    created_at         INTEGER NOT NULL DEFAULT 0,
    started_at         INTEGER,
    finished_at        INTEGER,
    priority           INTEGER NOT NULL DEFAULT 0,
    object_exists      BOOLEAN NOT NULL DEFAULT TRUE,
    settled            BOOLEAN NOT NULL DEFAULT FALSE,
    paused             BOOLEAN NOT NULL DEFAULT FALSE,
    estimated_duration INTEGER,
    planned            INTEGER NOT NULL DEFAULT -1,
    shard_size         INTEGER NOT NULL DEFAULT 0,
    root               INTEGER,
    halt               BLOB,
    reopen             BLOB,
    labels             BLOB,
    message            BLOB,
    spec               BLOB NOT NULL
);
CREATE INDEX runs_by_name ON runs (namespace, name);
CREATE INDEX runs_unsettled ON runs (id) WHERE NOT settled;
CREATE INDEX runs_present ON runs (phase) WHERE object_exists;
CREATE INDEX runs_unplanned ON runs (id) WHERE settled AND planned <> generation;
CREATE INDEX runs_archived ON runs (finished_at) WHERE NOT object_exists;

CREATE TABLE run_labels (
    run   INTEGER NOT NULL,
    key   TEXT NOT NULL,
    value TEXT NOT NULL,
    PRIMARY KEY (run, key)
);
CREATE INDEX run_labels_by_value ON run_labels (key, value, run);

CREATE TABLE commands (
    id          INTEGER PRIMARY KEY AUTOINCREMENT,
    run         INTEGER NOT NULL,
    generation  INTEGER NOT NULL,
    command     BLOB NOT NULL,
    outcome     BLOB,
    answered_at INTEGER
);
CREATE INDEX commands_pending ON commands (id) WHERE outcome IS NULL;
CREATE INDEX commands_answered ON commands (answered_at);

CREATE TABLE shards (
    id      INTEGER PRIMARY KEY AUTOINCREMENT,
    run     INTEGER NOT NULL,
    parent  INTEGER,
    top     BLOB NOT NULL,
    slot    INTEGER NOT NULL,
    start   INTEGER NOT NULL DEFAULT 0,
    items   INTEGER NOT NULL DEFAULT 1,
    load    INTEGER NOT NULL DEFAULT 1,
    version INTEGER NOT NULL DEFAULT 0,
    sealed  BOOLEAN NOT NULL DEFAULT FALSE,
    busy    BOOLEAN NOT NULL DEFAULT FALSE,
    trouble BLOB,
    head    BLOB NOT NULL,
    data    BLOB NOT NULL
);
CREATE INDEX shards_by_run ON shards (run, top);
CREATE INDEX shards_busy ON shards (slot) WHERE busy;

CREATE TABLE steps (
    run   INTEGER NOT NULL,
    site  INTEGER NOT NULL,
    shard INTEGER NOT NULL,
    tally BLOB NOT NULL,
    PRIMARY KEY (run, site, shard)
);
CREATE INDEX steps_by_shard ON steps (shard);

CREATE TABLE nodes (
    run    INTEGER NOT NULL,
    depth  INTEGER NOT NULL,
    path   BLOB NOT NULL,
    shard  INTEGER NOT NULL,
    live   BOOLEAN NOT NULL,
    failed BOOLEAN NOT NULL,
    phase  TEXT NOT NULL,
    kind   TEXT NOT NULL,
    site   INTEGER,
    name   TEXT NOT NULL,
    node   BLOB NOT NULL,
    data   BLOB NOT NULL,
    PRIMARY KEY (run, depth, path)
);
CREATE INDEX nodes_by_shard ON nodes (shard);
CREATE INDEX nodes_suspend ON nodes (run, path) WHERE kind = 'Suspend';
CREATE INDEX nodes_failed ON nodes (run, path) WHERE failed;

CREATE TABLE shard_mail (
    id     INTEGER PRIMARY KEY AUTOINCREMENT,
    shard  INTEGER NOT NULL,
    letter BLOB NOT NULL
);
CREATE INDEX shard_mail_by_shard ON shard_mail (shard);

CREATE TABLE coordinator_mail (
    id     INTEGER PRIMARY KEY AUTOINCREMENT,
    run    INTEGER NOT NULL,
    shard  INTEGER NOT NULL,
    letter BLOB NOT NULL
);

CREATE TABLE discards (
    uid       TEXT PRIMARY KEY,
    run       INTEGER NOT NULL,
    slot      INTEGER NOT NULL,
    namespace TEXT NOT NULL,
    name      TEXT NOT NULL,
    due       TEXT NOT NULL,
    delay_ms  INTEGER NOT NULL,
    due_at    INTEGER
);
CREATE INDEX discards_due ON discards (due_at) WHERE due_at IS NOT NULL;
CREATE INDEX discards_waiting ON discards (run) WHERE due_at IS NULL;

CREATE TABLE parcels (
    run       INTEGER NOT NULL,
    attempt   TEXT NOT NULL,
    direction TEXT NOT NULL,
    body      BLOB NOT NULL,
    PRIMARY KEY (run, attempt, direction)
);

CREATE TABLE mailbox (
    id         INTEGER PRIMARY KEY CHECK (id = 1),
    last_shard INTEGER NOT NULL DEFAULT 0
);
INSERT INTO mailbox (id) VALUES (1);

CREATE TABLE accounts (
    shard       INTEGER PRIMARY KEY,
    run         INTEGER NOT NULL,
    holds_locks BOOLEAN NOT NULL,
    standings   BLOB NOT NULL
);

CREATE TABLE closed_limits (
    run INTEGER NOT NULL,
    key BLOB NOT NULL
);
CREATE INDEX closed_limits_by_run ON closed_limits (run);

CREATE TABLE semaphores (
    namespace TEXT NOT NULL,
    name      TEXT NOT NULL,
    size      INTEGER NOT NULL CHECK (size >= 0),
    PRIMARY KEY (namespace, name)
);

CREATE TABLE samples (
    run       INTEGER NOT NULL,
    period    INTEGER NOT NULL,
    at        INTEGER NOT NULL,
    succeeded INTEGER NOT NULL,
    failed    INTEGER NOT NULL,
    active    INTEGER NOT NULL,
    PRIMARY KEY (run, period)
);

CREATE TABLE chores (
    run        INTEGER NOT NULL,
    kind       TEXT NOT NULL,
    generation INTEGER NOT NULL,
    due_at     INTEGER NOT NULL,
    failures   INTEGER NOT NULL DEFAULT 0,
    PRIMARY KEY (run, kind)
);
CREATE INDEX chores_due ON chores (kind, due_at);

CREATE TABLE purges (
    run INTEGER PRIMARY KEY
);
