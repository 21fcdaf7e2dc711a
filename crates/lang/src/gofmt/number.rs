//! Numbers as Go's `fmt` and `strconv` write and read them.

/// Bounds the padding that a format can ask for, once per item of a sequence.
const MAX_WIDTH: usize = 1024;

/// `%v`: the shortest digits that read back, with an exponent from a million up.
pub(crate) fn float_text(float: f64) -> String {
    if float.is_infinite() {
        return if float > 0.0 { "+Inf" } else { "-Inf" }.to_owned();
    }
    match scientific(float) {
        Some((digits, exponent)) if !(-4..6).contains(&exponent) => format!("{digits}e{exponent:+03}"),
        _ => float_plain(float),
    }
}

pub(super) fn float_json(float: f64) -> String {
    match scientific(float) {
        Some((digits, exponent)) if !(-6..21).contains(&exponent) => format!("{digits}e{exponent:+}"),
        _ => float_plain(float),
    }
}

/// The shortest digits that read back, with no exponent.
pub(crate) fn float_plain(float: f64) -> String {
    nearest(float, float.to_string(), |places| format!("{float:.places$}"))
}

/// Of two shortest forms that are equally near, Go writes the even one, and Rust does so only when it is
/// given the number of places.
fn nearest(float: f64, shortest: String, with_places: impl Fn(usize) -> String) -> String {
    let places = shortest.split_once('.').and_then(|(_, rest)| rest.split('e').next());
    places
        .map(|digits| with_places(digits.len()))
        .filter(|even| even.parse() == Ok(float))
        .unwrap_or(shortest)
}

/// The shortest digits that read back, with one before the point, and their exponent.
pub(crate) fn scientific(float: f64) -> Option<(String, i32)> {
    let text = nearest(float, format!("{float:e}"), |places| format!("{float:.places$e}"));
    let (digits, exponent) = text.split_once('e')?;
    Some((digits.to_owned(), exponent.parse().ok()?))
}

/// An integer in decimal, or with the prefix `0x`, `0o` or `0b`. Underscores may group digits.
pub(crate) fn parse_int(text: &str) -> Option<i64> {
    let text = text.replace('_', "").to_ascii_lowercase();
    let prefixed = [("0x", 16), ("0o", 8), ("0b", 2)]
        .into_iter()
        .find_map(|(prefix, radix)| text.strip_prefix(prefix).map(|digits| (digits, radix)));
    let (digits, radix) = prefixed.unwrap_or((&text, 10));
    i64::from_str_radix(digits, radix).ok()
}

/// `strconv.ParseFloat`. Unlike Rust it reads hexadecimal, lets underscores group digits, and refuses a number
/// that is too large.
pub(crate) fn parse_float(text: &str) -> Option<f64> {
    let text = text.to_ascii_lowercase();
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(&text);
    if matches!(unsigned, "inf" | "infinity") || text == "nan" {
        return text.parse().ok();
    }
    let size = match unsigned.strip_prefix("0x") {
        Some(rest) => hexadecimal_float(&ungrouped(&format!("0{rest}"), 16)?[1..])?,
        None if unsigned.starts_with(['+', '-']) => return None,
        None => ungrouped(unsigned, 10)?.parse().ok()?,
    };
    size.is_finite().then_some(if text.starts_with('-') { -size } else { size })
}

/// Without its underscores, if each stands between two digits.
fn ungrouped(text: &str, radix: u32) -> Option<String> {
    let is_digit = |c: char| c.is_digit(radix);
    let mut places = text.match_indices('_').map(|(at, _)| at);
    let groups = places.all(|at| text[..at].ends_with(is_digit) && text[at + 1..].starts_with(is_digit));
    groups.then(|| text.replace('_', ""))
}

/// What follows the `0x` of `0x1.8p3`.
fn hexadecimal_float(text: &str) -> Option<f64> {
    let (digits, exponent) = text.split_once('p')?;
    let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
    if whole.is_empty() && fraction.is_empty() {
        return None;
    }
    let mut exponent = i64::from(exponent.parse::<i32>().ok()?) - 4 * fraction.len() as i64;
    let mut bits = 0_u64;
    for digit in whole.chars().chain(fraction.chars()) {
        let digit = u64::from(digit.to_digit(16)?);
        if bits >> 60 == 0 {
            bits = bits << 4 | digit;
        } else {
            // A digit that does not fit can still break a tie in the rounding.
            bits |= u64::from(digit != 0);
            exponent += 4;
        }
    }
    // In two steps, since the power alone may be out of a float's range.
    let exponent = exponent.clamp(-2000, 2000) as i32;
    Some(bits as f64 * 2_f64.powi(exponent / 2) * 2_f64.powi(exponent - exponent / 2))
}

/// `fmt.Sprintf(format, n)`, for `withSequence.format`. As in Go, a format that does not fit one
/// integer is no error: the complaint goes into the text, as in `%!s(int=3)`.
pub fn sprintf_int(format: &str, n: i64) -> String {
    let mut out = String::new();
    let mut rest = format;
    let (mut used, mut indexed) = (false, false);
    while let Some((before, after)) = rest.split_once('%') {
        out.push_str(before);
        let (directive, after) = Directive::parse(after);
        let mut chars = after.chars();
        indexed |= directive.indexed;
        match chars.next() {
            None => out.push_str("%!(NOVERB)"),
            Some('%') => out.push('%'),
            Some(verb) if used && !directive.indexed => out.push_str(&format!("%!{verb}(MISSING)")),
            Some(verb) => {
                out.push_str(&directive.apply(verb, n));
                used = true;
            }
        }
        rest = chars.as_str();
    }
    out.push_str(rest);
    if !used && !indexed {
        out.push_str(&format!("%!(EXTRA int={n})"));
    }
    out
}

/// What stands between `%` and the verb.
struct Directive<'f> {
    flags: &'f str,
    width: usize,
    precision: Option<usize>,
    /// `%[1]d` names the argument, so that it can be used again.
    indexed: bool,
}

impl<'f> Directive<'f> {
    fn parse(text: &'f str) -> (Self, &'f str) {
        let (flags, rest) = text.split_at(text.bytes().take_while(|b| b"+-# 0".contains(b)).count());
        let (width, rest) = Self::count(rest);
        let (precision, rest) =
            rest.strip_prefix('.').map(Self::count).map_or((None, rest), |(n, rest)| (Some(n), rest));
        let after_index = rest.strip_prefix("[1]");
        (Self { flags, width, precision, indexed: after_index.is_some() }, after_index.unwrap_or(rest))
    }

    fn count(text: &str) -> (usize, &str) {
        let (digits, rest) = text.split_at(text.bytes().take_while(u8::is_ascii_digit).count());
        (digits.parse().unwrap_or(0).min(MAX_WIDTH), rest)
    }

    fn apply(&self, verb: char, n: i64) -> String {
        let has = |flag| self.flags.contains(flag);
        let size = n.unsigned_abs();
        let alternate = |prefix| if has('#') { prefix } else { "" };
        let (prefix, digits) = match verb {
            'd' | 'v' => ("", size.to_string()),
            'b' => (alternate("0b"), format!("{size:b}")),
            'o' => (alternate("0"), format!("{size:o}")),
            'O' => ("0o", format!("{size:o}")),
            'x' => (alternate("0x"), format!("{size:x}")),
            'X' => (alternate("0X"), format!("{size:X}")),
            'c' => {
                let c = u32::try_from(n).ok().and_then(char::from_u32).unwrap_or(char::REPLACEMENT_CHARACTER);
                return self.pad(&c.to_string());
            }
            _ => return format!("%!{verb}(int={})", self.apply('d', n)),
        };
        let sign = match n {
            ..0 => "-",
            _ if has('+') => "+",
            _ if has(' ') => " ",
            _ => "",
        };
        let zero_padded = if has('0') && !has('-') { self.width.saturating_sub(sign.len()) } else { 0 };
        let least = self.precision.unwrap_or(zero_padded);
        self.pad(&format!("{sign}{prefix}{digits:0>least$}"))
    }

    fn pad(&self, text: &str) -> String {
        let width = self.width;
        if self.flags.contains('-') { format!("{text:<width$}") } else { format!("{text:>width$}") }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn formats_a_sequence_item() {
        for (format, n, expected) in [
            ("%d", 7, "7"),
            ("testuser%02X", 11, "testuser0B"),
            ("%05d", -42, "-0042"),
            ("%+d%%", 3, "+3%"),
            ("[%4d]", 3, "[   3]"),
            ("[%-4d]", 3, "[3   ]"),
            ("%.3d", 5, "005"),
            ("%#x", 255, "0xff"),
            ("%b", 5, "101"),
            ("%c", 97, "a"),
            ("%[1]d-%03[1]d", 4, "4-004"),
            ("%s", 3, "%!s(int=3)"),
            ("%d %d", 3, "3 %!d(MISSING)"),
            ("plain", 3, "plain%!(EXTRA int=3)"),
        ] {
            assert_eq!(sprintf_int(format, n), expected, "{format}");
        }
        assert_eq!(sprintf_int("%0999999999d", 1).len(), MAX_WIDTH);
    }

    #[test]
    fn reads_floats_as_go_does() {
        for (text, expected) in [
            ("-1.5E3", -1500.0),
            ("1_000.5", 1000.5),
            ("0x1.8p1", 3.0),
            ("-0X_1P-2", -0.25),
            ("0x1.999999999999ap-4", 0.1),
            ("0x1p-1074", 5e-324),
            ("0x1.00000000000008000001p0", 1.0 + f64::EPSILON),
            ("+Inf", f64::INFINITY),
        ] {
            assert_eq!(parse_float(text), Some(expected), "{text}");
        }
        for text in
            ["", "1e999", "0x1p9999", "0x10", "0x.p1", "0xép1", "_1", "1__0", "1_.0", "+-1", "-nan", " 1"]
        {
            assert_eq!(parse_float(text), None, "{text}");
        }
    }

    #[test]
    fn a_tie_in_the_last_digit_goes_to_the_even_one() {
        assert_eq!(float_json(1e15 + 0.25), "1000000000000000.2");
        assert_eq!(float_text(1e15 + 0.25), "1.0000000000000002e+15");
    }

    #[test]
    fn prints_floats_as_the_default_verb_does() {
        let floats = [0.0, 2.5, 999_999.0, 1e6, 1_234_567.0, 0.0001, 0.00001, f64::INFINITY, f64::NAN];
        assert_eq!(floats.map(float_text).join(" "), "0 2.5 999999 1e+06 1.234567e+06 0.0001 1e-05 +Inf NaN");
    }
}
