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
    epoch      INTEGER NOT NULL DEFAULT 0,
    expires_at INTEGER NOT NULL DEFAULT 0
);

CREATE TABLE slots (
    slot  INTEGER PRIMARY KEY,
    owner TEXT,
    epoch INTEGER NOT NULL DEFAULT 0
);

CREATE TABLE runs (
    id         INTEGER PRIMARY KEY AUTOINCREMENT,
    generation INTEGER NOT NULL DEFAULT 0,
    spec       BLOB NOT NULL
);

CREATE TABLE shards (
    id      INTEGER PRIMARY KEY AUTOINCREMENT,
    run     INTEGER NOT NULL,
    parent  INTEGER,
    top     BLOB NOT NULL,
    slot    INTEGER NOT NULL,
    version INTEGER NOT NULL DEFAULT 0,
    sealed  BOOLEAN NOT NULL DEFAULT FALSE,
    busy    BOOLEAN NOT NULL DEFAULT FALSE,
    head    BLOB NOT NULL,
    data    BLOB NOT NULL
);
CREATE INDEX shards_by_run ON shards (run, top);
CREATE INDEX shards_busy ON shards (slot) WHERE busy;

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
