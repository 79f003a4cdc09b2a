//! The syntax of a calendar event: `[WEEKDAYS] [[YEAR-]MONTH-DAY] [[HOUR:]MINUTE[:SECOND]] [UTC]`.

use crate::units::is_digits;

const NAMED: &str =
    "minutely hourly daily weekly monthly quarterly semiannually semi-annually yearly annually";
const DAYS: [&str; 7] =
    ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"];

pub fn is_valid(text: &str) -> bool {
    let text = text.strip_suffix(" UTC").unwrap_or(text);
    let mut words = text.split_whitespace().peekable();
    let parts = [is_weekdays, is_date, is_time].map(|is_part| words.next_if(|word| is_part(word)));
    let is_spelled_out = parts.iter().any(Option::is_some) && words.next().is_none();
    text.len() <= 128 && (is_spelled_out || NAMED.split(' ').any(|name| name == text))
}

fn is_weekdays(word: &str) -> bool {
    let is_day = |day: &str| DAYS.iter().any(|name| day == *name || day == &name[..3]);
    word.to_lowercase().split(',').all(|days| days.splitn(2, "..").all(is_day))
}

fn is_date(word: &str) -> bool {
    match word.split('-').collect::<Vec<_>>()[..] {
        [month, day] => is_values(month, 13) && is_values(day, 32),
        [year, month, day] => is_values(year, 2200) && is_values(month, 13) && is_values(day, 32),
        _ => false,
    }
}

fn is_time(word: &str) -> bool {
    match word.split(':').collect::<Vec<_>>()[..] {
        [minute] => is_values(minute, 60),
        [hour, minute] => is_values(hour, 24) && is_values(minute, 60),
        [hour, minute, second] => {
            is_values(hour, 24) && is_values(minute, 60) && is_values(second, 60)
        }
        _ => false,
    }
}

/// `*`, `*/5` or a list such as `1,8..17/2`, with every number below `end`.
fn is_values(text: &str, end: u32) -> bool {
    let is_number = |text: &str| is_digits(text) && text.parse().is_ok_and(|it: u32| it < end);
    text.split(',').all(|item| {
        let (range, step) = item.split_once('/').unwrap_or((item, "1"));
        is_number(step) && (range == "*" && item == text || range.splitn(2, "..").all(is_number))
    })
}
