//! Answers the coordinator's queries.

use std::sync::Arc;

use anyhow::{Context as _, anyhow, bail};
use drover_proto::pb;
use drover_proto::pb::answer::Body as Answer;
use drover_proto::pb::query::Body as Query;
use tonic::transport::Channel;

use super::inventory;
use crate::context::Context;
use crate::images;

pub async fn answer(context: Arc<Context>, channel: Channel, query: pb::Query) -> pb::Answer {
    let body = look_up(&context, channel, query.body).await;
    pb::Answer { id: query.id, body: Some(body.unwrap_or_else(|it| Answer::Error(it.to_string()))) }
}

async fn look_up(
    context: &Context,
    channel: Channel,
    query: Option<Query>,
) -> anyhow::Result<Answer> {
    let peek = async |volume: String| {
        let path = context.node.image_file(&volume)?;
        let storage = volume.split(':').next().unwrap_or_default().to_owned();
        let peeked = context.storages.visit(&storage, move || images::peek(&path, &volume));
        peeked.await.map_err(anyhow::Error::msg)
    };
    Ok(match query.context("this agent is too old for that request; upgrade it")? {
        Query::Survey(request) => Answer::Inventory(inventory::take(context, &request).await?),
        Query::Peek(request) => Answer::Peek(peek(request.volume).await?),
        Query::Send(request) => {
            let file = request.file.unwrap_or_default();
            if peek(file.volume.clone()).await?.file.as_ref() != Some(&file) {
                bail!("{} has changed since the plan", file.volume);
            }
            let path = context.node.image_file(&file.volume)?;
            let pushed = images::push(channel, &request.key, &path).await;
            pushed.map_err(|status| anyhow!("{}", status.message()))?;
            Answer::Sent(pb::UploadReply {})
        }
        Query::Follow(request) => {
            let (key, arriving) = (request.key.parse()?, context.node.path(&request.arriving_at));
            if !context.images.follow_here(&key, &arriving).await? {
                context.images.follow(channel, &key).await?;
            }
            Answer::Sent(pb::UploadReply {})
        }
        Query::TaskLog(request) => {
            let task = request.upid.parse().map_err(|()| anyhow!("that is not a task id"))?;
            Answer::TaskLog(context.node.read_task_log(&task)?)
        }
    })
}
