use super::*;
use crate::testing::{cases, check_mutations, check_table};

const CASES: &str = include_str!("cases.txt");

#[test]
fn judges_as_govaluate_does() {
    check_table(CASES, |when| evaluate(when).map(|verdict| verdict.to_string()));
}

#[test]
fn only_an_empty_condition_is_true_by_default() {
    assert_eq!(evaluate(""), Ok(true));
    assert_eq!(evaluate("a ==\n  a\n"), Ok(true));
    assert!(evaluate(" ").is_err());
}

#[test]
fn a_cron_workflow_needs_its_strings_quoted() {
    assert_eq!(evaluate_strict("'a' == 'a' && 2 > 1"), Ok(true));
    assert_eq!(
        evaluate_strict("a == 'a'").unwrap_err().to_string(),
        "Failed to evaluate 'when' expression 'a == 'a'': the word a needs quotes"
    );
}

#[test]
fn errors_read_like_argos() {
    let error = |when| evaluate(when).unwrap_err().to_string();
    assert_eq!(
        error("a @ b"),
        "Invalid 'when' expression 'a @ b': Invalid token: '@' (hint: try wrapping the affected expression in quotes (\"))"
    );
    assert_eq!(error("1 + 1"), "Expected boolean evaluation for '1 + 1'. Got 2");
}

#[test]
fn size_and_nesting_are_bounded() {
    assert_eq!(evaluate(&format!("{}true", "a == b || ".repeat(2000))), Ok(true));
    for huge in [
        "(".repeat(5000),
        "! ".repeat(5000),
        "1 + ".repeat(50_000) + "1 > 0",
        "a".repeat(2 << 20),
        "a =~ b || ".repeat(200) + "true",
    ] {
        let error = evaluate(&huge).unwrap_err();
        assert!(matches!(error, WhenError::Invalid { .. }) && error.to_string().len() < 400, "{error}");
    }
}

#[test]
fn a_damaged_condition_gets_an_answer() {
    check_mutations(cases(CASES).map(|(when, _)| when), |when| evaluate(when).is_ok());
}
