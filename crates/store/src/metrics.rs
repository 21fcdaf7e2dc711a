//! The store's metrics.

use metrics::{counter, describe_counter, describe_gauge, gauge};

use crate::Refusal;

const REACHABLE: &str = "tiphys_database_reachable";
const REFUSING: &str = "tiphys_database_refusing_writes";
const ERRORS: &str = "tiphys_database_errors_total";

pub fn register() {
    describe_gauge!(
        REACHABLE,
        "1 if the database answered this process's latest statement, and takes writes."
    );
    describe_gauge!(REFUSING, "1 while the database refuses writes for this reason.");
    describe_counter!(ERRORS, "Statements and connections that failed or timed out.");
    gauge!(REACHABLE).increment(0);
    refusing(None);
    counter!(ERRORS).increment(0);
}

pub(crate) fn answered(answered: bool, is_refusing: bool) {
    gauge!(REACHABLE).set(u8::from(answered && !is_refusing));
    if !answered {
        counter!(ERRORS).increment(1);
    }
}

pub(crate) fn refusing(refusal: Option<Refusal>) {
    for reason in Refusal::ALL {
        gauge!(REFUSING, "reason" => reason.label()).set(u8::from(refusal == Some(reason)));
    }
}
