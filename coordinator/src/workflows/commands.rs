//! Answering the commands that replicas have stored. Each answer is committed with its effect.

use tiphys_model::mail::Edit;
use tiphys_model::{Command, CommandId, Halt, Outcome, Phase, Run, State};
use tiphys_store::PendingCommand;

use super::object::Workflow;
use super::visit::{TERMINATED, Visit};
use crate::decide::Order;
use crate::trouble::Result;

/// `None` once the command has taken effect and been answered. Otherwise the answer still to be stored.
pub(super) type Unanswered = Option<Outcome>;

pub(super) fn refuse(reason: impl Into<String>) -> Result<Unanswered> {
    Ok(Some(Outcome::Refused(reason.into())))
}

impl Visit<'_> {
    pub async fn obey(&mut self, pending: PendingCommand, object: Option<&Workflow>) -> Result<()> {
        let PendingCommand { id, run, generation, command } = pending;
        let unanswered = match (self.term.store.runs().get(run).await?, command) {
            (_, None) => refuse("the leading coordinator is too old for this command"),
            (None, _) => refuse("the workflow has been deleted from the archive"),
            (Some(run), _) if run.generation != generation => {
                refuse("the workflow has been retried meanwhile")
            }
            (Some(run), Some(Command::Retry { reopen, parameters })) => {
                self.obey_retry(id, &run, object, reopen, &parameters).await
            }
            (Some(run), _) if run.phase.is_terminal() => refuse("the workflow has finished"),
            (Some(run), Some(Command::Abandon)) => self.abandon(id, &run).await,
            (Some(run), Some(Command::Edit(edit))) => self.edit(id, &run, edit).await,
        }?;
        if let Some(outcome) = unanswered {
            self.term.leader.commands().answer(id, &outcome).await?;
        }
        Ok(())
    }

    async fn abandon(&self, id: CommandId, run: &Run) -> Result<Unanswered> {
        if run.phase == Phase::Pending {
            self.end_unstarted(run, Phase::Failed, TERMINATED).await?;
            return Ok(Some(Outcome::Done));
        }
        self.term.desk.order(Order::Halt { run: run.id, halt: Halt::Abandon, command: Some(id) }).await?;
        Ok(None)
    }

    async fn edit(&self, id: CommandId, run: &Run, edit: Edit) -> Result<Unanswered> {
        match self.term.store.pictures().locate(run.id, &edit.path).await? {
            Some((shard, row))
                if matches!(row.state, State::Suspend { .. }) && row.phase == Phase::Running =>
            {
                self.term.desk.order(Order::Edit { shard, edit, command: Some(id) }).await?;
                Ok(None)
            }
            Some((_, row)) => refuse(format!("node {} is not a Suspend node that waits", row.name)),
            None => refuse(format!("the workflow has no node at {}", edit.path)),
        }
    }
}
