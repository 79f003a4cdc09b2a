//! Detects a damaged store file. SQLite itself takes an empty file for a new database.

use std::path::Path;

use anyhow::Context;
use rusqlite::config::DbConfig;
use rusqlite::{Connection, ErrorCode, OpenFlags};

const SMALLEST_PAGE: u64 = 512;

/// What is wrong with the file; it follows the file's name in a sentence.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SqliteDamage {
    #[error("is an empty file")]
    Empty,
    #[error("lacks drover's tables")]
    NoTables,
    #[error("is cut short or damaged")]
    Broken,
}

impl SqliteDamage {
    /// Migrates nothing, and leaves a damaged file and its log as they are. An error says that the
    /// file could not be checked, as when it may not be read.
    pub fn of(path: &Path) -> anyhow::Result<Option<Self>> {
        let check = || {
            // Opening an empty file would delete its log, which may hold most of the records.
            match path.metadata()?.len() {
                0 => return Ok(Some(Self::Empty)),
                1..SMALLEST_PAGE => return Ok(Some(Self::Broken)),
                _ => {}
            }
            let connection = Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_WRITE)?;
            connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
            let damage = match check_contents(&connection, path) {
                Err(error) if is_corruption(&error) => Some(Self::Broken),
                other => other?,
            };
            connection
                .set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, damage.is_some())?;
            anyhow::Ok(damage)
        };
        check().with_context(|| format!("cannot open the store {}", path.display()))
    }
}

fn is_corruption(error: &rusqlite::Error) -> bool {
    matches!(error.sqlite_error_code(), Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase))
}

fn check_contents(connection: &Connection, path: &Path) -> rusqlite::Result<Option<SqliteDamage>> {
    let number = |sql: &str| connection.query_row(sql, [], |row| row.get::<_, u32>(0));
    let format = number("PRAGMA user_version")?;
    if format as usize > super::MIGRATIONS.len() {
        return Ok(None);
    }
    let tables = number(
        "SELECT count(*) FROM sqlite_schema WHERE name IN ('records', 'events', 'history')",
    )?;
    if format == 0 || tables < 3 {
        return Ok(Some(SqliteDamage::NoTables));
    }
    // SQLite reads what is missing of a last page as zeros. While there is a log, that may have the page.
    let length = |path: &Path| path.metadata().map_or(0, |it| it.len());
    let mut log = path.as_os_str().to_owned();
    log.push("-wal");
    let has_partial_page = !length(path).is_multiple_of(number("PRAGMA page_size")?.into());
    let is_cut = has_partial_page && length(log.as_ref()) == 0;
    let integrity: String =
        connection.query_row("PRAGMA integrity_check(1)", [], |row| row.get(0))?;
    Ok((is_cut || integrity != "ok").then_some(SqliteDamage::Broken))
}
