mod json;
pub mod rows;
mod table;
