-- Keep in step with ../sqlite. Times are milliseconds since the Unix epoch, and records are JSON as
-- bytes, because `jsonb` refuses a NUL that a step may print. There are no foreign keys: each would
-- lock a run's row from every commit of every worker.

CREATE TABLE meta (
    id          BIGINT PRIMARY KEY CHECK (id = 1),
    database_id TEXT NOT NULL, -- labels our pods, so that another database's sweeper leaves them alone
    secret      TEXT NOT NULL  -- authenticates a worker's stream
);

CREATE TABLE leader (
    id         BIGINT PRIMARY KEY CHECK (id = 1),
    holder     TEXT,
    url        TEXT,
    epoch      BIGINT NOT NULL DEFAULT 0,
    expires_at BIGINT NOT NULL DEFAULT 0 -- by the database's clock
);

CREATE TABLE slots (
    slot  BIGINT PRIMARY KEY,
    owner TEXT,
    epoch BIGINT NOT NULL DEFAULT 0
);

CREATE TABLE runs (
    id         BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    generation BIGINT NOT NULL DEFAULT 0,
    spec       BYTEA NOT NULL
);

CREATE TABLE shards (
    id      BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    run     BIGINT NOT NULL,
    parent  BIGINT,
    top     BYTEA NOT NULL, -- the path key of the top node
    slot    BIGINT NOT NULL,
    version BIGINT NOT NULL DEFAULT 0,
    sealed  BOOLEAN NOT NULL DEFAULT FALSE,
    busy    BOOLEAN NOT NULL DEFAULT FALSE,
    head    BYTEA NOT NULL,
    data    BYTEA NOT NULL  -- of the top node
) WITH (fillfactor = 50);
CREATE INDEX shards_by_run ON shards (run, top);
CREATE INDEX shards_busy ON shards (slot) WHERE busy;

-- `live` has no index, so that a pod's updates stay inside their page.
CREATE TABLE nodes (
    run    BIGINT NOT NULL,
    depth  BIGINT NOT NULL,
    path   BYTEA NOT NULL,
    shard  BIGINT NOT NULL,
    live   BOOLEAN NOT NULL,
    failed BOOLEAN NOT NULL, -- a Failed or Error leaf
    phase  TEXT NOT NULL,
    kind   TEXT NOT NULL,
    site   BIGINT,
    name   TEXT NOT NULL,
    node   BYTEA NOT NULL,
    data   BYTEA NOT NULL,
    PRIMARY KEY (run, depth, path)
) WITH (fillfactor = 60);
CREATE INDEX nodes_by_shard ON nodes (shard);
CREATE INDEX nodes_failed ON nodes (run, path) WHERE failed;

-- Ids can commit out of order: read a whole mailbox, and delete by id.
CREATE TABLE shard_mail (
    id     BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    shard  BIGINT NOT NULL, -- the addressee
    letter BYTEA NOT NULL
);
CREATE INDEX shard_mail_by_shard ON shard_mail (shard);

CREATE TABLE coordinator_mail (
    id     BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    run    BIGINT NOT NULL,
    shard  BIGINT NOT NULL, -- the sender
    letter BYTEA NOT NULL
);

-- Released pods that are to be deleted. They may outlive their run's rows.
CREATE TABLE discards (
    uid       TEXT PRIMARY KEY,
    run       BIGINT NOT NULL,
    slot      BIGINT NOT NULL,
    namespace TEXT NOT NULL,
    name      TEXT NOT NULL,
    due       TEXT NOT NULL, -- 'now', 'completion' or 'success'
    delay_ms  BIGINT NOT NULL,
    due_at    BIGINT         -- NULL until the moment that `due` names has come
);
CREATE INDEX discards_due ON discards (due_at) WHERE due_at IS NOT NULL;
CREATE INDEX discards_waiting ON discards (run) WHERE due_at IS NULL;

-- What is too large to travel in a pod's spec or its termination message.
CREATE TABLE parcels (
    run       BIGINT NOT NULL,
    attempt   TEXT NOT NULL,
    direction TEXT NOT NULL, -- 'download' or 'upload', as the executor sees it
    body      BYTEA NOT NULL,
    PRIMARY KEY (run, attempt, direction)
);
