//! The store's metrics.

use metrics::{counter, describe_counter, describe_gauge, gauge};

const REACHABLE: &str = "tiphys_database_reachable";
const ERRORS: &str = "tiphys_database_errors_total";

pub fn register() {
    describe_gauge!(REACHABLE, "1 if the database answered this process's latest statement.");
    describe_counter!(ERRORS, "Statements and connections that failed or timed out.");
    gauge!(REACHABLE).increment(0);
    counter!(ERRORS).increment(0);
}

pub(crate) fn answered(answered: bool) {
    gauge!(REACHABLE).set(u8::from(answered));
    if !answered {
        counter!(ERRORS).increment(1);
    }
}
