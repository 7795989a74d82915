//! CSV cells that a spreadsheet neither evaluates nor converts.

/// A spreadsheet shows a longer integer in scientific notation, and saves it that way.
const MAX_INTEGER_DIGITS: usize = 11;

const MONTH_NAMES: [&str; 12] = [
    "january",
    "february",
    "march",
    "april",
    "may",
    "june",
    "july",
    "august",
    "september",
    "october",
    "november",
    "december",
];

/// Quotes do not stop a spreadsheet from reading a formula, a number or a date, so any text that
/// could be one gets a leading apostrophe. Removing one leading apostrophe always gives `text` back.
pub fn quote_text(text: &str) -> String {
    let prefix = if is_short_integer(text) || is_plain_text(text) { "" } else { "'" };
    format!("\"{prefix}{}\"", text.replace('"', "\"\""))
}

fn is_short_integer(text: &str) -> bool {
    let is_canonical = text.parse::<u64>().is_ok_and(|number| number.to_string() == text);
    is_canonical && text.len() <= MAX_INTEGER_DIGITS
}

/// Whether `text` starts with a letter, and is neither a boolean nor a date such as `MAR1`.
fn is_plain_text(text: &str) -> bool {
    let text = text.to_lowercase();
    let word = text.split(|character: char| !character.is_alphabetic()).next().unwrap_or_default();
    let is_month = word.len() >= 3 && MONTH_NAMES.iter().any(|name| name.starts_with(word));
    !(word.is_empty() || is_month || matches!(text.trim_end(), "true" | "false"))
}
