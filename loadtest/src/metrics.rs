//! Reads a page in Prometheus' text format.

use std::collections::BTreeMap;

#[derive(Clone, Debug, PartialEq)]
pub struct Sample {
    pub name: String,
    pub labels: BTreeMap<String, String>,
    pub value: f64,
}

impl Sample {
    /// Empty if it has no such label, as in Prometheus.
    pub fn label(&self, name: &str) -> &str {
        self.labels.get(name).map_or("", String::as_str)
    }
}

#[derive(Clone, Debug, Default)]
pub struct Metrics {
    pub text: String,
}

impl Metrics {
    pub fn samples<'a>(&'a self, name: &'a str) -> impl Iterator<Item = Sample> + 'a {
        let lines = self.text.lines().filter(move |line| line.starts_with(name));
        lines.filter_map(parse).filter(move |sample| sample.name == name)
    }

    /// The sum of the series that have all these labels. `None` if there is no such series.
    pub fn sum(&self, name: &str, labels: &[(&str, &str)]) -> Option<f64> {
        let chosen =
            self.samples(name).filter(|it| labels.iter().all(|(key, value)| it.label(key) == *value));
        chosen.map(|sample| sample.value).reduce(|a, b| a + b)
    }
}

fn parse(line: &str) -> Option<Sample> {
    let (name, mut rest) = line.split_at(line.find(['{', ' '])?);
    let mut labels = BTreeMap::new();
    if let Some(inside) = rest.strip_prefix('{') {
        rest = inside;
        while !rest.starts_with('}') {
            let (key, quoted) = rest.split_once("=\"")?;
            let (value, after) = unquote(quoted)?;
            labels.insert(key.to_owned(), value);
            rest = after.trim_start_matches(',');
        }
        rest = &rest[1..];
    }
    Some(Sample { name: name.to_owned(), labels, value: rest.split_whitespace().next()?.parse().ok()? })
}

/// Splits after the closing quote.
fn unquote(text: &str) -> Option<(String, &str)> {
    let mut value = String::new();
    let mut characters = text.chars();
    loop {
        match characters.next()? {
            '"' => return Some((value, characters.as_str())),
            '\\' => value.push(characters.next().map(|escaped| if escaped == 'n' { '\n' } else { escaped })?),
            character => value.push(character),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sums_the_series_of_one_name() {
        let text = "# HELP a x\na{k=\"1\",m=\"} \\\"q\\\",\"} 2\na{k=\"2\"} 1e1\na_total 100\nb 5\n";
        let metrics = Metrics { text: text.to_owned() };
        assert_eq!(metrics.sum("a", &[]), Some(12.0));
        assert_eq!(metrics.sum("a", &[("m", "} \"q\",")]), Some(2.0));
        assert_eq!(metrics.sum("b", &[]), Some(5.0));
        assert_eq!(metrics.sum("a", &[("k", "3")]), None);
    }
}
