//! The warnings and notes of a command. They go to standard error at once, and any page that the command writes shows
//! them again, since its readers do not have the terminal.

use std::sync::Mutex;

const MOST_KEPT: usize = 40;

static SO_FAR: Mutex<Vec<String>> = Mutex::new(Vec::new());

pub fn add(text: String) {
    crate::tell!("{text}");
    let mut so_far = crate::lock(&SO_FAR);
    if so_far.len() < MOST_KEPT && !so_far.contains(&text) {
        so_far.push(text);
    }
}

pub fn so_far() -> Vec<String> {
    crate::lock(&SO_FAR).clone()
}

#[macro_export]
macro_rules! caution {
    ($($words:tt)*) => { $crate::cautions::add(format!($($words)*)) };
}
