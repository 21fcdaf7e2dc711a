//! All SQL, for PostgreSQL and SQLite.
