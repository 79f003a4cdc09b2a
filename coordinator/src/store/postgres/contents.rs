//! What a database holds of drover's, and whether this coordinator may use it.

use anyhow::{Result, ensure};
use tokio_postgres::GenericClient;

use super::tables::{MIGRATIONS, TABLES};
use crate::store::backend::refuse_newer;

#[derive(Debug, PartialEq)]
pub enum Contents {
    Nothing,
    /// Some of the tables, with no record in them.
    Remains,
    Store {
        format: usize,
    },
}

pub async fn has_tables(client: &impl GenericClient) -> Result<bool> {
    let found = "SELECT to_regclass('drover.state') IS NOT NULL";
    Ok(client.query_one(found, &[]).await?.try_get(0)?)
}

/// How many of these exist.
async fn count_tables(client: &impl GenericClient, names: &[&str]) -> Result<usize> {
    let count = "SELECT count(to_regclass(name)) FROM unnest($1::text[]) name";
    Ok(client.query_one(count, &[&names]).await?.try_get::<_, i64>(0)?.try_into()?)
}

pub async fn has_records(client: &impl GenericClient) -> Result<bool> {
    let any = "SELECT EXISTS (SELECT 1 FROM drover.records)";
    Ok(count_tables(client, &["drover.records"]).await? == 1
        && client.query_one(any, &[]).await?.try_get(0)?)
}

/// For a store that lacks some of its tables.
async fn remains(client: &impl GenericClient) -> Result<Contents> {
    ensure!(
        !has_records(client).await?,
        "it has records, but has lost other tables or their rows; restore the database, or run \
         `DROP SCHEMA drover CASCADE` there and then `drover restore`"
    );
    Ok(Contents::Remains)
}

pub async fn contents(client: &impl GenericClient, owner: &str) -> Result<Contents> {
    let tables = count_tables(client, &TABLES).await?;
    if tables == 0 {
        return Ok(Contents::Nothing);
    }
    if !has_tables(client).await? {
        return remains(client).await;
    }
    let Some(state) = client.query_opt("SELECT * FROM drover.state", &[]).await? else {
        return remains(client).await;
    };
    let format = usize::try_from(state.try_get::<_, i32>("format")?)?;
    refuse_newer(format, MIGRATIONS.len())?;
    ensure!(
        state.try_get::<_, &str>("owner")? == owner,
        "it belongs to a coordinator with other keys; set this machine up with `drover standby join`, \
         or use another database"
    );
    ensure!(
        !state.try_get::<_, bool>("moved")?,
        "its records were moved to another store, and what is left is stale; \
         `DROP SCHEMA drover CASCADE` empties the database"
    );
    if tables < TABLES.len() { remains(client).await } else { Ok(Contents::Store { format }) }
}
