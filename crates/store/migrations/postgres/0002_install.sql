-- Signs the certificates of the servers' listeners. The first server that needs it makes it.
CREATE TABLE authority (
    id          BIGINT PRIMARY KEY CHECK (id = 1),
    certificate TEXT NOT NULL, -- both as PEM
    key         TEXT NOT NULL
);

-- The latest write that any server saw refused. A full disk often still takes an update inside one page.
ALTER TABLE meta ADD COLUMN refusal TEXT;
ALTER TABLE meta ADD COLUMN refused_at BIGINT NOT NULL DEFAULT 0;

-- Before there was an authority, workers sent this in plain text.
UPDATE meta SET secret = replace(gen_random_uuid()::text || gen_random_uuid()::text, '-', '');
