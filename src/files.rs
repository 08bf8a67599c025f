//! Checks on files that are made before anything is written.

use std::path::Path;

use anyhow::{Result, ensure};

pub fn check_writable(path: &Path) -> Result<()> {
    ensure!(!path.is_dir(), "it is a folder");
    let folder = path.parent().filter(|folder| *folder != "").unwrap_or(Path::new("."));
    ensure!(folder.is_dir(), "its folder does not exist");
    Ok(rustix::fs::access(if path.exists() { path } else { folder }, rustix::fs::Access::WRITE_OK)?)
}
