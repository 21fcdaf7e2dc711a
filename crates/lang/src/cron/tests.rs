use super::*;
use crate::testing::{cases, check_mutations, check_table};

const CASES: &str = include_str!("cases.txt");

fn time(text: &str) -> Time {
    gofmt::parse_rfc3339(text).unwrap()
}

#[test]
fn ticks_as_robfig_cron_does() {
    check_table(CASES, |input| {
        let (spec, start) = input.split_once('|').unwrap();
        Schedule::parse(spec, None).map(|schedule| {
            let ticks =
                std::iter::successors(schedule.next_after(time(start)), |tick| schedule.next_after(*tick));
            let ticks: Vec<_> = ticks.take(4).map(gofmt::rfc3339).collect();
            if ticks.is_empty() { "never".to_owned() } else { ticks.join(" ") }
        })
    });
}

#[test]
fn reads_the_clock_of_the_given_zone() {
    let schedule = Schedule::parse("0 9 * * *", Some("Asia/Tokyo")).unwrap();
    let tick = time("2024-03-10T00:00:00Z");
    assert_eq!(schedule.next_after(Time(tick.0 - 1)), Some(tick));
    assert_eq!(schedule.next_after(tick), Some(time("2024-03-11T00:00:00Z")));
}

#[test]
fn errors_name_the_field_or_the_zone() {
    let error = |spec, zone| Schedule::parse(spec, zone).unwrap_err().to_string();
    assert_eq!(
        error("0 24 * * *", None),
        r#"cron schedule "0 24 * * *" is malformed: the hour must be from 0 to 23, not "24""#
    );
    assert_eq!(
        error("@daily", Some("Paris")),
        r#"unknown time zone "Paris": use an IANA name such as Europe/Paris"#
    );
}

#[test]
fn has_no_tick_beyond_the_calendar() {
    for spec in ["* * * * *", "@every 1h"] {
        assert_eq!(Schedule::parse(spec, None).unwrap().next_after(Time(i64::MAX)), None);
    }
}

#[test]
fn a_damaged_schedule_is_refused_or_ticks_forwards() {
    let start = time("2024-03-09T14:05:07Z");
    check_mutations(cases(CASES).filter_map(|(input, _)| input.split('|').next()), |spec| {
        let tick = Schedule::parse(spec, None).ok().and_then(|schedule| schedule.next_after(start));
        tick.inspect(|tick| assert!(tick.0 > start.0)).is_some()
    });
}
