//! `tiphys items`: every item of a loop, printed a page at a time.

use anyhow::{Context, Result};
use serde_json::json;
use tiphys_api::types::{Item, ItemQuery};

use super::{CommandResult, ItemFormat, Items, print, text};
use crate::exit::usage;

const COLUMNS: [&str; 10] =
    ["index", "name", "path", "phase", "message", "exitCode", "attempts", "inputs", "outputs", "result"];

pub async fn export(Items { name, step, phase, output, connection }: Items) -> CommandResult {
    let session = connection.open().map_err(usage)?;
    let mut query = ItemQuery { step, phase, ..ItemQuery::default() };
    loop {
        let page = session.client.items(&session.namespace, &name, &query).await?;
        print(&match output {
            ItemFormat::Jsonl => page.items.iter().map(|item| text::json(item, false)).collect(),
            ItemFormat::Csv => table(&page.items, query.after.is_none()).context("cannot write CSV")?,
        })?;
        query.after = page.next;
        if query.after.is_none() {
            return Ok(());
        }
    }
}

fn table(items: &[Item], with_header: bool) -> Result<String> {
    let mut table = csv::Writer::from_writer(Vec::new());
    if with_header {
        table.write_record(COLUMNS)?;
    }
    for item in items {
        table.write_record([
            item.index.to_string(),
            as_text(&item.name),
            as_text(&item.path),
            item.phase.clone(),
            as_text(&item.message),
            item.exit_code.map(|code| code.to_string()).unwrap_or_default(),
            item.attempts.to_string(),
            json!(item.inputs).to_string(),
            json!(item.outputs).to_string(),
            as_text(item.result.as_deref().unwrap_or_default()),
        ])?;
    }
    Ok(String::from_utf8(table.into_inner()?)?)
}

/// A spreadsheet takes a cell that begins with a sign for a formula, and one that begins with a digit for a
/// number or a date. An apostrophe keeps it text.
fn as_text(cell: &str) -> String {
    let is_safe = cell.chars().next().is_none_or(|first| first.is_alphabetic() || matches!(first, '{' | '['));
    if is_safe { cell.to_owned() } else { format!("'{cell}") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_cell_becomes_a_formula_a_number_or_another_row() -> Result<()> {
        for text in ["=1+1", "+1", "-1", "@A1", "\t=1", " =1", "007", "1-2", "\"a\",\r\n=b"] {
            let item = Item { message: text.into(), result: Some(text.into()), ..Item::default() };
            let table = table(&[item], true)?;
            let rows =
                csv::Reader::from_reader(table.as_bytes()).into_records().collect::<Result<Vec<_>, _>>()?;
            assert_eq!(rows.len(), 1);
            assert_eq!([&rows[0][4], &rows[0][9]], [format!("'{text}").as_str(); 2]);
        }
        Ok(())
    }
}
