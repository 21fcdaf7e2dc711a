//! Go's time layouts, which spell a format as the moment `Mon Jan 2 15:04:05 MST 2006`.

use std::fmt::Write;

use jiff::Zoned;
use jiff::civil::DateTime;
use jiff::tz::{Offset, TimeZone};

pub(crate) const RFC3339: &str = "2006-01-02T15:04:05Z07:00";
pub(crate) const RFC3339_NANO: &str = "2006-01-02T15:04:05.999999999Z07:00";

const MONTHS: [&str; 12] = [
    "January",
    "February",
    "March",
    "April",
    "May",
    "June",
    "July",
    "August",
    "September",
    "October",
    "November",
    "December",
];
const WEEKDAYS: [&str; 7] = ["Sunday", "Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday"];

#[derive(Clone, Copy, PartialEq)]
enum Unit {
    Year,
    ShortYear,
    Month,
    Day,
    DayOfYear,
    Hour,
    Hour12,
    Minute,
    Second,
}

#[derive(Clone, Copy, PartialEq)]
enum Pad {
    None,
    Zeros,
    Spaces,
}

#[derive(Clone, Copy)]
enum Field {
    Literal,
    Number(Unit, Pad),
    MonthName,
    WeekdayName,
    Meridiem,
    ZoneName,
    Offset,
    Fraction,
}

/// Longer spellings come before their prefixes.
const FIELDS: &[(&str, Field)] = &[
    ("January", Field::MonthName),
    ("Jan", Field::MonthName),
    ("Monday", Field::WeekdayName),
    ("Mon", Field::WeekdayName),
    ("MST", Field::ZoneName),
    ("PM", Field::Meridiem),
    ("pm", Field::Meridiem),
    ("2006", Field::Number(Unit::Year, Pad::Zeros)),
    ("002", Field::Number(Unit::DayOfYear, Pad::Zeros)),
    ("__2", Field::Number(Unit::DayOfYear, Pad::Spaces)),
    ("_2", Field::Number(Unit::Day, Pad::Spaces)),
    ("01", Field::Number(Unit::Month, Pad::Zeros)),
    ("02", Field::Number(Unit::Day, Pad::Zeros)),
    ("03", Field::Number(Unit::Hour12, Pad::Zeros)),
    ("04", Field::Number(Unit::Minute, Pad::Zeros)),
    ("05", Field::Number(Unit::Second, Pad::Zeros)),
    ("06", Field::Number(Unit::ShortYear, Pad::Zeros)),
    ("15", Field::Number(Unit::Hour, Pad::Zeros)),
    ("1", Field::Number(Unit::Month, Pad::None)),
    ("2", Field::Number(Unit::Day, Pad::None)),
    ("3", Field::Number(Unit::Hour12, Pad::None)),
    ("4", Field::Number(Unit::Minute, Pad::None)),
    ("5", Field::Number(Unit::Second, Pad::None)),
];

/// Takes the next field, and its spelling, off the front of `layout`.
fn next_field<'l>(layout: &mut &'l str) -> Option<(Field, &'l str)> {
    let first = layout.chars().next()?;
    let rest = &layout[first.len_utf8()..];
    let found = match first {
        '-' | 'Z' => ["070000", "07:00:00", "0700", "07:00", "07"]
            .into_iter()
            .find(|shape| rest.starts_with(shape))
            .map(|shape| (Field::Offset, shape.len() + 1)),
        '.' | ',' => {
            let digits = leading_digits(rest);
            let uniform = ['0', '9'].into_iter().any(|digit| digits.chars().all(|c| c == digit));
            (uniform && !digits.is_empty()).then_some((Field::Fraction, digits.len() + 1))
        }
        '_' if rest.starts_with("2006") => None,
        _ => {
            FIELDS.iter().find(|(spelling, _)| layout.starts_with(spelling)).and_then(|(spelling, field)| {
                // "Month" and "Janet" are words.
                let word = matches!(*spelling, "Jan" | "Mon")
                    && layout[3..].starts_with(|c: char| c.is_ascii_lowercase());
                (!word).then_some((*field, spelling.len()))
            })
        }
    };
    let (field, length) = found.unwrap_or((Field::Literal, first.len_utf8()));
    let (spelling, rest) = layout.split_at(length);
    *layout = rest;
    Some((field, spelling))
}

fn leading_digits(text: &str) -> &str {
    &text[..text.bytes().take_while(u8::is_ascii_digit).count()]
}

pub(crate) fn month_name(time: &Zoned) -> &'static str {
    MONTHS[time.month() as usize - 1]
}

pub(crate) fn weekday_name(time: &Zoned) -> &'static str {
    WEEKDAYS[time.weekday().to_sunday_zero_offset() as usize]
}

/// Rounds down, where `Timestamp::as_second` rounds towards 1970.
pub(crate) fn unix_seconds(time: &Zoned) -> i64 {
    time.timestamp().as_nanosecond().div_euclid(1_000_000_000) as i64
}

pub(crate) fn format(time: &Zoned, mut layout: &str) -> String {
    let mut out = String::new();
    while let Some((field, spelling)) = next_field(&mut layout) {
        let name = |name: &'static str| if spelling.len() == 3 { &name[..3] } else { name };
        match field {
            Field::Literal => out.push_str(spelling),
            Field::Number(unit, pad) => {
                let (number, width) = (number(time, unit), spelling.len());
                let _ = match pad {
                    Pad::Spaces => write!(out, "{number:width$}"),
                    Pad::Zeros | Pad::None => write!(out, "{number:0width$}"),
                };
            }
            Field::MonthName => out.push_str(name(month_name(time))),
            Field::WeekdayName => out.push_str(name(weekday_name(time))),
            Field::Meridiem if time.hour() >= 12 => out.push_str(spelling),
            Field::Meridiem => out.push_str(if spelling == "PM" { "AM" } else { "am" }),
            Field::ZoneName if time.time_zone().iana_name().is_some() => {
                out.push_str(time.time_zone().to_offset_info(time.timestamp()).abbreviation());
            }
            Field::ZoneName => write_offset(time.offset(), "-0700", &mut out),
            Field::Offset => write_offset(time.offset(), spelling, &mut out),
            Field::Fraction => {
                let digits = format!("{:09}", time.subsec_nanosecond());
                let digits = &digits[..(spelling.len() - 1).min(9)];
                let digits = if spelling.ends_with('9') { digits.trim_end_matches('0') } else { digits };
                if !digits.is_empty() {
                    out.extend([&spelling[..1], digits]);
                }
            }
        }
    }
    out
}

fn number(time: &Zoned, unit: Unit) -> i16 {
    match unit {
        Unit::Year => time.year(),
        Unit::ShortYear => time.year().max(0) % 100,
        Unit::Month => time.month().into(),
        Unit::Day => time.day().into(),
        Unit::DayOfYear => time.day_of_year(),
        Unit::Hour => time.hour().into(),
        Unit::Hour12 => ((time.hour() + 11) % 12 + 1).into(),
        Unit::Minute => time.minute().into(),
        Unit::Second => time.second().into(),
    }
}

fn write_offset(offset: Offset, spelling: &str, out: &mut String) {
    if offset.is_zero() && spelling.starts_with('Z') {
        return out.push('Z');
    }
    let seconds = offset.seconds().abs();
    let parts = [seconds / 3600, seconds / 60 % 60, seconds % 60].map(|part| format!("{part:02}"));
    out.push(if offset.is_negative() { '-' } else { '+' });
    out.push_str(&parts[..offset_parts(spelling)].join(if spelling.contains(':') { ":" } else { "" }));
}

/// How many of hours, minutes and seconds an offset's spelling has.
fn offset_parts(spelling: &str) -> usize {
    spelling.bytes().filter(u8::is_ascii_digit).count() / 2
}

/// Go's `ParseInLocation`: `zone` applies unless the text has an offset of its own.
pub(crate) fn parse(text: &str, mut layout: &str, zone: &TimeZone) -> Option<Zoned> {
    let mut reader = Reader { rest: text, month: 1, day: 1, ..Reader::default() };
    while let Some((field, spelling)) = next_field(&mut layout) {
        reader.field(field, spelling)?;
        // Seconds take a fraction even where the layout shows none.
        if let Field::Number(Unit::Second, _) = field
            && !matches!(next_field(&mut { layout }), Some((Field::Fraction, _)))
        {
            reader.fraction();
        }
    }
    reader.finish(zone)
}

#[derive(Default)]
struct Reader<'t> {
    rest: &'t str,
    year: i16,
    month: i8,
    day: i8,
    day_of_year: Option<i16>,
    hour: i8,
    minute: i8,
    second: i8,
    nanosecond: i32,
    afternoon: Option<bool>,
    offset: Option<Offset>,
}

impl Reader<'_> {
    fn field(&mut self, field: Field, spelling: &str) -> Option<()> {
        match field {
            Field::Literal if spelling == " " => {
                self.rest = self.rest.strip_prefix(' ')?.trim_start_matches(' ')
            }
            Field::Literal => self.rest = self.rest.strip_prefix(spelling)?,
            Field::Number(unit, pad) => self.number(unit, pad, spelling.len().max(2))?,
            Field::MonthName => self.month = self.name(&MONTHS, spelling)? as i8 + 1,
            Field::WeekdayName => _ = self.name(&WEEKDAYS, spelling)?,
            Field::Meridiem => self.afternoon = Some(self.name(&["AM", "PM"], spelling)? == 1),
            Field::ZoneName => {
                let length = self.rest.bytes().take_while(u8::is_ascii_uppercase).count();
                let (name, rest) = (3..=5).contains(&length).then(|| self.rest.split_at(length))?;
                self.rest = rest;
                self.offset = self.offset.or(matches!(name, "UTC" | "GMT").then_some(Offset::UTC));
            }
            Field::Offset => self.offset = Some(self.offset(spelling)?),
            Field::Fraction => {
                let digits = self.fraction();
                return (spelling.ends_with('9') || digits == spelling.len() - 1).then_some(());
            }
        }
        Some(())
    }

    fn number(&mut self, unit: Unit, pad: Pad, width: usize) -> Option<()> {
        if pad == Pad::Spaces {
            self.rest = self.rest.trim_start_matches(' ');
        }
        let number = self.digits(if pad == Pad::Zeros && unit != Unit::Hour { width } else { 1 }, width)?;
        match unit {
            Unit::Year => self.year = number,
            Unit::ShortYear => self.year = number + if number >= 69 { 1900 } else { 2000 },
            Unit::Month => self.month = number as i8,
            Unit::Day => self.day = number as i8,
            Unit::DayOfYear => self.day_of_year = Some(number),
            Unit::Hour12 if number > 12 => return None,
            Unit::Hour | Unit::Hour12 => self.hour = number as i8,
            Unit::Minute => self.minute = number as i8,
            Unit::Second => self.second = number as i8,
        }
        Some(())
    }

    fn digits(&mut self, least: usize, most: usize) -> Option<i16> {
        let (digits, rest) =
            self.rest.split_at(self.rest.bytes().take(most).take_while(u8::is_ascii_digit).count());
        self.rest = rest;
        if digits.len() >= least { digits.parse().ok() } else { None }
    }

    fn name(&mut self, names: &[&str], spelling: &str) -> Option<usize> {
        names.iter().position(|name| {
            let name = if spelling.len() == 3 { &name[..3] } else { name };
            let found =
                self.rest.split_at_checked(name.len()).filter(|(word, _)| word.eq_ignore_ascii_case(name));
            found.map(|(_, rest)| self.rest = rest).is_some()
        })
    }

    /// Reads a fraction of a second if there is one, and says how many digits it had.
    fn fraction(&mut self) -> usize {
        let digits = self.rest.strip_prefix(['.', ',']).map_or("", leading_digits);
        if !digits.is_empty() {
            self.nanosecond = format!("{digits:0<9.9}").parse().unwrap_or(0);
            self.rest = &self.rest[digits.len() + 1..];
        }
        digits.len()
    }

    fn offset(&mut self, spelling: &str) -> Option<Offset> {
        if spelling.starts_with('Z')
            && let Some(rest) = self.rest.strip_prefix('Z')
        {
            self.rest = rest;
            return Some(Offset::UTC);
        }
        let sign = if self.rest.starts_with('-') { -1 } else { 1 };
        self.rest = self.rest.strip_prefix(['+', '-'])?;
        let mut seconds = 0;
        for scale in [3600, 60, 1].into_iter().take(offset_parts(spelling)) {
            if scale < 3600 && spelling.contains(':') {
                self.rest = self.rest.strip_prefix(':')?;
            }
            seconds += scale * i32::from(self.digits(2, 2)?);
        }
        Offset::from_seconds(sign * seconds).ok()
    }

    fn finish(self, zone: &TimeZone) -> Option<Zoned> {
        if !self.rest.is_empty() {
            return None;
        }
        let hour = match self.afternoon {
            Some(true) if self.hour < 12 => self.hour + 12,
            Some(false) if self.hour == 12 => 0,
            _ => self.hour,
        };
        let mut civil =
            DateTime::new(self.year, self.month, self.day, hour, self.minute, self.second, self.nanosecond)
                .ok()?;
        if let Some(day) = self.day_of_year {
            civil = civil.with().day_of_year(day).build().ok()?;
        }
        civil.to_zoned(self.offset.map_or_else(|| zone.clone(), TimeZone::fixed)).ok()
    }
}
