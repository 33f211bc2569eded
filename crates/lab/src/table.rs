//! A table whose cells stay text, on a terminal, in Markdown and in HTML.

use std::fmt::Write;

pub struct Table {
    /// Each heading, and whether its column holds numbers.
    columns: Vec<(String, bool)>,
    rows: Vec<(Vec<String>, bool)>,
}

/// As the text of an element or an attribute of HTML or SVG.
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

/// One long cell does not push the others of its column apart by more than this.
const WIDEST: usize = 100;

impl Table {
    /// A heading that starts with `>` is that of a column of numbers.
    pub fn new(headings: &[&str]) -> Self {
        Self::aligned(headings.iter().map(|heading| (heading.trim_start_matches('>'), heading.starts_with('>'))))
    }

    pub fn aligned<'a>(columns: impl Iterator<Item = (&'a str, bool)>) -> Self {
        Self { columns: columns.map(|(heading, numbers)| (heading.into(), numbers)).collect(), rows: Vec::new() }
    }

    /// A faulty row stands out.
    pub fn push(&mut self, cells: impl Into<Vec<String>>, failed: bool) {
        self.rows.push((cells.into(), failed));
    }

    /// The columns in which some row has something.
    fn shown(&self) -> Vec<usize> {
        (0..self.columns.len()).filter(|&column| self.rows.iter().any(|(cells, _)| !cells[column].is_empty())).collect()
    }

    fn headings(&self) -> Vec<String> {
        self.columns.iter().map(|(heading, _)| heading.to_string()).collect()
    }

    pub fn text(&self) -> String {
        let (headings, mut text) = (self.headings(), String::new());
        let lines = || [&headings].into_iter().chain(self.rows.iter().map(|(cells, _)| cells));
        let width = |column: usize| lines().map(|cells| cells[column].chars().count()).max().unwrap_or(0).min(WIDEST);
        let widths: Vec<_> = self.shown().into_iter().map(|column| (column, width(column))).collect();
        for cells in lines() {
            for &(column, width) in &widths {
                let cell = &cells[column];
                let _ = if self.columns[column].1 {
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
        let mut text = line(&|column| markdown(&self.columns[column].0));
        text += &line(&|column| if self.columns[column].1 { "--:" } else { "---" }.into());
        for (cells, failed) in &self.rows {
            text += &line(&|column| match markdown(cells[column].trim()) {
                cell if *failed && self.columns[column].0 == "verdict" => format!("**{cell}**"),
                cell => cell,
            });
        }
        text
    }

    pub fn html(&self) -> String {
        let shown = self.shown();
        let line = |tag: &str, cells: &[String], failed: bool| {
            let cell = |&column: &usize| {
                let class = if self.columns[column].1 { "number" } else { &self.columns[column].0 };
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
        let rows: String = self.rows.iter().map(|(cells, failed)| line("td", cells, *failed)).collect();
        format!("<div class=\"grid\"><table>\n{}{rows}</table></div>\n", line("th", &self.headings(), false))
    }
}
