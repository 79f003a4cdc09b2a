//! One query to one agent, over its stream.

use std::time::Duration;

use drover_proto::pb::{answer, query};

use crate::server::prelude::*;

/// How long an agent is given once it has let a query time out.
const OVERDUE_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Debug, thiserror::Error)]
pub enum QueryError {
    #[error("its agent is not connected")]
    Disconnected,
    #[error("{0}")]
    Failed(String),
}

type Answer = Result<answer::Body, QueryError>;

/// Waits for as long as the agent stays connected.
pub async fn ask_untimed(coordinator: &Coordinator, node: &NodeId, body: query::Body) -> Answer {
    let sent = coordinator.lock().links.get_mut(node).map(|link| link.send_query(body));
    let unread = || QueryError::Failed("its agent has stopped reading".to_owned());
    let answer = sent.ok_or(QueryError::Disconnected)?.ok_or_else(unread)?;
    match answer.await.map_err(|_| QueryError::Disconnected)? {
        answer::Body::Error(error) => Err(QueryError::Failed(error)),
        body => Ok(body),
    }
}

/// An agent that does not answer is waited for in full only once, so that it does not hold up every plan.
pub async fn ask(coordinator: &Coordinator, node: &NodeId, body: query::Body) -> Answer {
    let link = coordinator.read().links.get(node).map(|link| (link.serial, link.overdue));
    let (serial, overdue) = link.ok_or(QueryError::Disconnected)?;
    let full = Duration::from_secs(coordinator.settings.answer_seconds.get().into());
    let limit = if overdue { OVERDUE_TIMEOUT } else { full };
    let asked = ask_untimed(coordinator, node, body);
    if let Ok(answer) = tokio::time::timeout(limit, asked).await {
        return answer;
    }
    if overdue {
        return Err(QueryError::Failed("its agent still does not answer".to_owned()));
    }
    if let Some(link) = coordinator.lock().links.get_mut(node).filter(|it| it.serial == serial) {
        link.overdue = true;
    }
    Err(QueryError::Failed(format!("its agent did not answer in {} s", limit.as_secs())))
}
