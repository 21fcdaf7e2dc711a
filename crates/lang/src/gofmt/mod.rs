//! Go's text formats, wherever Argo lets them show: JSON, numbers, times and regular expressions.

mod json;
pub(crate) mod layout;
mod number;
mod quote;
mod regexp;

use jiff::Timestamp;
use jiff::tz::TimeZone;
use tiphys_model::Time;

pub(crate) use json::{JsonStyle, to_json_in};
pub use json::{compact, parameters_json, parse_json, to_json, unescape_html};
pub use number::sprintf_int;
pub(crate) use number::{float_plain, float_text, parse_float, parse_int, scientific};
pub(crate) use quote::quote;
pub use quote::with_quoted_values;
pub(crate) use regexp::compile_regex;

/// `2024-03-09T14:05:07Z`: whole seconds, in UTC.
pub fn rfc3339(t: Time) -> String {
    layout::format(&timestamp(t).to_zoned(TimeZone::UTC), layout::RFC3339)
}

/// Reads a time with any offset, and drops the fraction of a second.
pub fn parse_rfc3339(text: &str) -> Option<Time> {
    let parsed = layout::parse(text, layout::RFC3339, &TimeZone::UTC)?;
    Some(Time::from_secs(layout::unix_seconds(&parsed)))
}

/// The value of `workflow.creationTimestamp.<letter>`, or `None` if Argo has no such variable.
pub fn strftime(letter: char, t: Time) -> Option<String> {
    let layout = match letter {
        's' => return Some(t.as_secs().to_string()),
        'A' => "Monday",
        'a' => "Mon",
        'B' => "January",
        'b' => "Jan",
        'd' => "02",
        'H' => "15",
        'I' => "03",
        'L' => ".000",
        'M' => "04",
        'm' => "01",
        'p' => "PM",
        'S' => "05",
        'Y' => "2006",
        'y' => "06",
        'Z' => "MST",
        'z' => "-0700",
        _ => return None,
    };
    Some(layout::format(&timestamp(t).to_zoned(TimeZone::UTC), layout))
}

/// Saturates at the years -9999 and 9999.
pub(crate) fn timestamp(t: Time) -> Timestamp {
    Timestamp::from_millisecond(t.0).unwrap_or(if t.0 < 0 { Timestamp::MIN } else { Timestamp::MAX })
}

/// Go's `LoadLocation`. `Local` is UTC, so that every process gives the same answer.
pub(crate) fn time_zone(name: &str) -> Option<TimeZone> {
    match name {
        "" | "UTC" | "Local" => Some(TimeZone::UTC),
        _ => TimeZone::get(name).ok().filter(|zone| !zone.is_unknown()),
    }
}

/// Shortens users' text for an error message, which may end up in a node's status.
pub(crate) fn excerpt(text: &str) -> String {
    match text.char_indices().nth(200) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::check_mutations;

    const SATURDAY: Time = Time(1_709_993_107_250);

    #[test]
    fn rfc3339_is_whole_seconds_in_utc() {
        assert_eq!(rfc3339(SATURDAY), "2024-03-09T14:05:07Z");
        assert_eq!(rfc3339(Time(-1)), "1969-12-31T23:59:59Z");
        assert_eq!(parse_rfc3339("2024-03-09T15:05:07.9+01:00"), Some(Time(1_709_993_107_000)));
        for bad in ["", "2024-03-09", "2024-03-09T14:05:07", "2024-02-30T00:00:00Z"] {
            assert_eq!(parse_rfc3339(bad), None, "{bad}");
        }
    }

    #[test]
    fn times_beyond_the_calendar_saturate() {
        assert!(rfc3339(Time(i64::MAX)).starts_with("9999-12-"));
        assert!(rfc3339(Time(i64::MIN)).starts_with("-9999-01-"));
    }

    #[test]
    fn damaged_times_formats_and_patterns_get_an_answer() {
        check_mutations(["2024-03-09T15:05:07.9+01:00"], |text| parse_rfc3339(text).is_some());
        check_mutations(["a%+08.3[1]d%%"], |format| !sprintf_int(format, i64::MIN).contains("%!"));
        check_mutations([r"[][:alpha:]\d]{2}\Qa\E\x{41}"], |pattern| compile_regex(pattern).is_ok());
        let time = timestamp(SATURDAY).to_zoned(TimeZone::UTC);
        check_mutations(["Mon January _2 002 3:04:05.000 pm MST Z07:00 2006"], |form| {
            layout::parse(&layout::format(&time, form), form, &TimeZone::UTC).is_some()
        });
    }

    #[test]
    fn strftime_knows_argos_letters_only() {
        let all: Vec<_> = ('A'..='z').filter_map(|letter| strftime(letter, SATURDAY)).collect();
        assert_eq!(
            all.join(" "),
            "Saturday March 14 02 .250 05 07 2024 UTC Sat Mar 09 03 PM 1709993107 24 +0000"
        );
    }
}
