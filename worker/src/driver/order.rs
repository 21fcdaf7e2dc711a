//! One order: which request it needs next, and what each answer means for it.

use std::sync::Arc;
use std::time::Duration;

use tiphys_cluster::{DeletePod, Error};
use tiphys_engine::PodEvent;
use tiphys_engine::pod::Manifest;
use tiphys_model::pod::{PodId, PodView};

use super::queue::Class;
use crate::backoff::backoff;

/// How long a pod may be missing from the watch before we ask the API server. Far above the watch's
/// usual lag, so that the normal path has no read.
pub const UNSEEN_PATIENCE: Duration = Duration::from_secs(30);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// How often a create waits for an earlier pod of its node to make way: 13 s in all.
const PREDECESSOR_WAITS: u32 = 7;

/// One call to the API server.
#[derive(Clone, Debug, PartialEq)]
pub enum Call {
    Create(PodId, Arc<Manifest>),
    Get,
    Start { uid: String },
    Expire { uid: String },
    Release { uid: String },
    Delete { uid: String, options: DeletePod },
}

/// The pod, for a create or a get.
pub type Reply = Result<Option<PodView>, Error>;

#[derive(Debug)]
pub enum Goal {
    Create {
        manifest: Arc<Manifest>,
        /// The UID of an earlier pod of this node, to delete because it has the name.
        evict: Option<String>,
    },
    /// Find out whether a create that is no longer wanted has made a pod.
    Cancel,
    /// Report the sightings of this pod, and make one write.
    Follow { uid: String, write: Option<Write> },
    /// Delete the pod, release it, or both in that order.
    Remove { uid: String, delete: Option<DeletePod>, release: bool },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Write {
    Start,
    Expire,
    Kill,
}

#[derive(Debug)]
pub struct Order {
    pub name: String,
    pub goal: Goal,
    /// We do not know what exists, so the next request is a get.
    pub must_look: bool,
    /// A create may have landed, or may yet.
    pub doubted: bool,
    /// The pod is in the watch's cache, which will tell of every change.
    pub watched: bool,
    /// Answers that made no progress.
    pub setbacks: u32,
}

/// What follows an answer.
#[derive(Debug, Default)]
pub struct Reaction {
    pub event: Option<PodEvent>,
    pub next: Next,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Next {
    /// Make the next request, if there is one.
    #[default]
    Continue,
    /// Go to the back of a lane that is now held.
    Requeue,
    Pause(Duration),
    Done,
}

impl Reaction {
    fn tell(event: PodEvent, next: Next) -> Self {
        Self { event: Some(event), next }
    }

    fn silent(next: Next) -> Self {
        Self { event: None, next }
    }
}

impl Order {
    pub fn new(name: String, goal: Goal) -> Self {
        Self { name, goal, must_look: false, doubted: false, watched: false, setbacks: 0 }
    }

    pub fn uid(&self) -> Option<&str> {
        match &self.goal {
            Goal::Follow { uid, .. } | Goal::Remove { uid, .. } => Some(uid),
            Goal::Create { .. } | Goal::Cancel => None,
        }
    }

    /// `None` if it needs no request now.
    pub fn class(&self) -> Option<Class> {
        match self.goal {
            Goal::Create { .. } => Some(Class::Create),
            Goal::Cancel | Goal::Follow { write: Some(Write::Kill | Write::Expire), .. } => Some(Class::Kill),
            Goal::Follow { write: None, .. } if !self.must_look => None,
            Goal::Follow { .. } | Goal::Remove { .. } => Some(Class::Proceed),
        }
    }

    pub fn call(&self, pod_id: Option<&PodId>) -> Call {
        let delete = |uid: &String, options| Call::Delete { uid: uid.clone(), options };
        match (&self.goal, pod_id) {
            _ if self.must_look => Call::Get,
            (Goal::Create { evict: Some(uid), .. }, _) => delete(uid, DeletePod::default()),
            (Goal::Create { manifest, .. }, Some(pod_id)) => Call::Create(pod_id.clone(), manifest.clone()),
            (Goal::Follow { uid, write: Some(Write::Start) }, _) => Call::Start { uid: uid.clone() },
            (Goal::Follow { uid, write: Some(Write::Expire) }, _) => Call::Expire { uid: uid.clone() },
            (Goal::Follow { uid, write: Some(Write::Kill) }, _) => delete(uid, DeletePod::default()),
            (Goal::Remove { uid, delete: Some(options), .. }, _) => delete(uid, options.clone()),
            (Goal::Remove { uid, delete: None, .. }, _) => Call::Release { uid: uid.clone() },
            (Goal::Create { .. } | Goal::Cancel | Goal::Follow { .. }, _) => Call::Get,
        }
    }

    /// Takes a pod of this very id and name for the one that was to be made.
    pub fn adopt(&mut self, uid: &str) -> PodEvent {
        *self = Self::new(std::mem::take(&mut self.name), Goal::Follow { uid: uid.into(), write: None });
        PodEvent::Created { uid: uid.into() }
    }

    /// Drops a write that this sighting of our pod shows to be needless.
    pub fn see(&mut self, pod: &PodView) -> PodEvent {
        if let Goal::Follow { write, .. } = &mut self.goal {
            let over = pod.deletion.is_some() || pod.has_ended();
            write.take_if(|write| match write {
                _ if over => true,
                Write::Start => !pod.gated,
                Write::Expire => pod.deadline_seconds == Some(PodView::EXPIRED),
                Write::Kill => false,
            });
        }
        PodEvent::Seen(Box::new(pod.clone()))
    }

    /// The goal may have changed while `call` was in flight.
    pub fn handle_reply(
        &mut self,
        call: &Call,
        reply: Reply,
        pod_id: Option<&PodId>,
        database: &str,
    ) -> Reaction {
        let reply = match reply {
            Err(error) if error.is_transient() => return self.delayed(call, &error),
            Err(Error::NotFound(_)) if *call == Call::Get => Ok(None),
            definite => definite,
        };
        match (&self.goal, pod_id) {
            (Goal::Create { .. } | Goal::Cancel, Some(pod_id)) => self.making(call, reply, pod_id, database),
            (Goal::Remove { .. }, _) => self.removing(call, reply),
            _ => self.following(call, reply),
        }
    }

    fn delayed(&mut self, call: &Call, error: &Error) -> Reaction {
        if matches!(call, Call::Create(..)) && self.uid().is_none() {
            // Admission comes before the existence check, so our own pod could be what fills the quota.
            self.doubted |= matches!(error, Error::InDoubt(_));
            self.must_look = self.doubted;
        }
        let quota = matches!(error, Error::Quota(_));
        Reaction::tell(PodEvent::Delayed { quota, message: error.to_string() }, Next::Requeue)
    }

    fn making(&mut self, call: &Call, reply: Reply, pod_id: &PodId, database: &str) -> Reaction {
        let cancelled = matches!(self.goal, Goal::Cancel);
        let gone = Reaction::tell(PodEvent::Gone { uid: None }, Next::Done);
        match (call, reply) {
            (_, Ok(Some(pod))) if is_of(&pod, pod_id, database) && pod.name == self.name => {
                Reaction::tell(self.adopt(&pod.uid), Next::Continue)
            }
            (Call::Get, Ok(_)) if cancelled => gone,
            (Call::Get, Ok(Some(pod))) => self.name_in_use(&pod, pod_id, database),
            (Call::Get, Ok(None)) => {
                self.must_look = false;
                Reaction::default()
            }
            (Call::Get, Err(error)) => self.refused(&error),
            (Call::Create(..), Err(Error::AlreadyExists(_))) => {
                self.must_look = true;
                self.setbacks += 1;
                Reaction::silent(if self.setbacks == 1 { Next::Continue } else { self.pause() })
            }
            (Call::Create(..), Err(error @ Error::Conflict(_))) => self.refused(&error),
            (Call::Create(..), Err(_)) if cancelled => gone,
            (Call::Create(..), Err(error)) => {
                Reaction::tell(PodEvent::Rejected(error.to_string()), Next::Done)
            }
            (Call::Create(..), Ok(_)) => {
                // Its sightings could never reach its node. It stays gated, so it does not run.
                let message = "admission changed the pod's name, or removed Tiphys's labels or annotations";
                Reaction::tell(PodEvent::Rejected(message.into()), Next::Done)
            }
            // An eviction. Whatever came of it, a look tells whether the name is free.
            _ => {
                if let Goal::Create { evict, .. } = &mut self.goal {
                    *evict = None;
                }
                self.must_look = true;
                Reaction::default()
            }
        }
    }

    fn name_in_use(&mut self, pod: &PodView, pod_id: &PodId, database: &str) -> Reaction {
        let age = |pod_id: &PodId| (pod_id.generation, pod_id.incarnation);
        let earlier =
            |old: &PodId| old.run == pod_id.run && old.path == pod_id.path && age(old) < age(pod_id);
        let predecessor = pod.database.as_deref() == Some(database) && pod.id.as_ref().is_some_and(earlier);
        self.setbacks += 1;
        if !predecessor || self.setbacks > PREDECESSOR_WAITS {
            return Reaction::tell(PodEvent::NameTaken, Next::Done);
        }
        if let Goal::Create { evict, .. } = &mut self.goal
            && pod.has_ended()
            && !pod.tracked
            && pod.deletion.is_none()
        {
            *evict = Some(pod.uid.clone());
            self.must_look = false;
            return Reaction::default();
        }
        // Its release or deletion is most likely under way, and a node's pod name should not hang on that race.
        Reaction::silent(self.pause())
    }

    fn following(&mut self, call: &Call, reply: Reply) -> Reaction {
        let Goal::Follow { uid, write } = &mut self.goal else { return Reaction::default() };
        match (call, reply) {
            // The watch saw the pod first.
            (Call::Create(..), _) => Reaction::default(),
            // The watch has found the pod meanwhile, and may know more than this answer.
            (Call::Get, _) if !self.must_look => Reaction::default(),
            (Call::Get, Ok(Some(pod))) if pod.uid == *uid => {
                self.must_look = false;
                Reaction::tell(self.see(&pod), Next::Continue)
            }
            (Call::Get, Ok(_)) => Reaction::tell(PodEvent::Gone { uid: Some(uid.clone()) }, Next::Done),
            (_, Ok(_)) => {
                write.take_if(|write| match call {
                    Call::Delete { uid: deleted, .. } => *write == Write::Kill && deleted == uid,
                    Call::Expire { .. } => *write == Write::Expire,
                    _ => *write == Write::Start,
                });
                Reaction::default()
            }
            // The watch is about to give the pod's last state, which a bare `Gone` must not overtake.
            (_, Err(Error::NotFound(_) | Error::Conflict(_))) => {
                self.must_look = true;
                self.setbacks += 1;
                Reaction::silent(Next::Pause(backoff(self.setbacks + 3, LONGEST_PAUSE)))
            }
            (_, Err(error)) => self.refused(&error),
        }
    }

    fn removing(&mut self, call: &Call, reply: Reply) -> Reaction {
        match (reply, &mut self.goal) {
            (Ok(_), Goal::Remove { delete, release: true, .. }) if matches!(call, Call::Delete { .. }) => {
                *delete = None;
                Reaction::default()
            }
            (Ok(_) | Err(Error::NotFound(_) | Error::Conflict(_)), _) => Reaction::silent(Next::Done),
            (Err(error), _) => self.refused(&error),
        }
    }

    /// A policy refuses a write to a pod that exists. Someone may mend the policy, so this fails no step.
    fn refused(&mut self, error: &Error) -> Reaction {
        self.setbacks += 1;
        Reaction::tell(PodEvent::Delayed { quota: false, message: error.to_string() }, self.pause())
    }

    fn pause(&self) -> Next {
        Next::Pause(backoff(self.setbacks, LONGEST_PAUSE))
    }
}

/// Ids are numbered by database, so another database's pod may well have the same.
pub fn is_of(pod: &PodView, pod_id: &PodId, database: &str) -> bool {
    pod.id.as_ref() == Some(pod_id) && pod.database.as_deref() == Some(database)
}
