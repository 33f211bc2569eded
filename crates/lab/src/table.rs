//! A table of text cells, rendered for a terminal, as Markdown or as HTML.

use std::fmt::Write;

pub struct Table {
    headings: Vec<String>,
    is_numeric: Vec<bool>,
    rows: Vec<Row>,
}

struct Row {
    cells: Vec<String>,
    failed: bool,
}

/// Escapes text for an element or attribute of HTML or SVG.
pub fn xml(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;").replace('\'', "&#39;")
}

pub fn markdown(text: &str) -> String {
    let characters: Vec<_> = text.chars().collect();
    let within_word = |at: usize| {
        [at.wrapping_sub(1), at + 1].iter().all(|&at| characters.get(at).is_some_and(|next| next.is_alphanumeric()))
    };
    let mut escaped = String::new();
    for (at, &character) in characters.iter().enumerate() {
        match character {
            '&' => escaped += "&amp;",
            '<' => escaped += "&lt;",
            '>' => escaped += "&gt;",
            '_' if within_word(at) => escaped.push('_'),
            '\\' | '`' | '*' | '_' | '[' | ']' | '|' | '~' | '#' | '$' => escaped.extend(['\\', character]),
            _ => escaped.push(character),
        }
    }
    escaped
}

/// The widest padding of a column, so that one long cell does not stretch all rows.
const WIDEST: usize = 100;

impl Table {
    /// A heading that starts with `>` marks a right-aligned column of numbers.
    pub fn new(headings: &[&str]) -> Self {
        let is_numeric = headings.iter().map(|heading| heading.starts_with('>')).collect();
        let headings = headings.iter().map(|heading| heading.trim_start_matches('>').into()).collect();
        Self { headings, is_numeric, rows: Vec::new() }
    }

    /// A failed row is highlighted.
    pub fn push(&mut self, cells: impl Into<Vec<String>>, failed: bool) {
        self.rows.push(Row { cells: cells.into(), failed });
    }

    /// The columns that are not empty.
    fn shown(&self) -> Vec<usize> {
        (0..self.headings.len()).filter(|&column| self.rows.iter().any(|row| !row.cells[column].is_empty())).collect()
    }

    pub fn text(&self) -> String {
        let mut text = String::new();
        let lines = || [&self.headings].into_iter().chain(self.rows.iter().map(|row| &row.cells));
        let width = |column: usize| lines().map(|cells| cells[column].chars().count()).max().unwrap_or(0).min(WIDEST);
        let widths: Vec<_> = self.shown().into_iter().map(|column| (column, width(column))).collect();
        for cells in lines() {
            for &(column, width) in &widths {
                let cell = &cells[column];
                let _ = if self.is_numeric[column] {
                    write!(text, "{cell:>width$}  ")
                } else {
                    write!(text, "{cell:width$}  ")
                };
            }
            text.truncate(text.trim_end_matches(' ').len());
            text.push('\n');
        }
        text
    }

    pub fn markdown(&self) -> String {
        let shown = self.shown();
        let line = |cell: &dyn Fn(usize) -> String| {
            format!("| {} |\n", shown.iter().map(|&column| cell(column)).collect::<Vec<_>>().join(" | "))
        };
        let mut text = line(&|column| markdown(&self.headings[column]));
        text += &line(&|column| if self.is_numeric[column] { "--:" } else { "---" }.into());
        for Row { cells, failed } in &self.rows {
            text += &line(&|column| match markdown(cells[column].trim()) {
                cell if *failed && self.headings[column] == "verdict" => format!("**{cell}**"),
                cell => cell,
            });
        }
        text
    }

    pub fn html(&self) -> String {
        let shown = self.shown();
        let line = |tag: &str, cells: &[String], failed: bool| {
            let cell = |&column: &usize| {
                let class = if self.is_numeric[column] { "number" } else { &self.headings[column] };
                // A long name may break anywhere, or it would push the figures out of sight.
                let long = if cells[column].chars().count() > 32 { " long" } else { "" };
                format!("<{tag} class=\"{class}{long}\">{}</{tag}>", xml(&cells[column]))
            };
            format!(
                "<tr{}>{}</tr>\n",
                if failed { " class=\"faulty\"" } else { "" },
                shown.iter().map(cell).collect::<String>()
            )
        };
        let rows: String = self.rows.iter().map(|row| line("td", &row.cells, row.failed)).collect();
        format!("<div class=\"grid\"><table>\n{}{rows}</table></div>\n", line("th", &self.headings, false))
    }
}
