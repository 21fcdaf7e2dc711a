//! A worker's watch on the pods of its slots, which feeds the real cache.

use std::time::Instant;

use tiphys_cluster::Watched;
use tiphys_model::pod::PodView;
use tiphys_model::{Slot, Time};
use tiphys_worker::decide::{Change, Driver, Mirror};

use crate::cluster::Cluster;

#[derive(Default)]
pub struct Watch {
    pub mirror: Mirror,
    /// It delivers nothing before this.
    pub stalled_until: Time,
    /// How much of the API server's log it has delivered.
    delivered: usize,
    is_scheduled: bool,
}

impl Watch {
    /// False if a delivery is on its way already.
    pub fn schedule(&mut self) -> bool {
        !std::mem::replace(&mut self.is_scheduled, true)
    }

    pub fn deliver(
        &mut self,
        cluster: &Cluster,
        owns: impl Fn(Slot) -> bool,
        driver: &mut Driver,
        now: Instant,
    ) {
        self.is_scheduled = false;
        let news = &cluster.log()[std::mem::replace(&mut self.delivered, cluster.log().len())..];
        let events = news.iter().filter(|write| write.slot_before.is_some_and(&owns)).map(|write| {
            let view = write.pod.view.clone();
            if view.slot.is_none() || write.is_gone { Watched::Left(view) } else { Watched::Seen(view) }
        });
        self.apply(events, driver, now);
    }

    /// Drops whatever it had not delivered, and lists again.
    pub fn relist(
        &mut self,
        cluster: &Cluster,
        owns: impl Fn(Slot) -> bool,
        driver: &mut Driver,
        now: Instant,
    ) {
        self.delivered = cluster.log().len();
        let own = cluster.pods().filter(|pod| pod.view.slot.is_some_and(&owns));
        let listed = own.map(|pod| Watched::Seen(pod.view.clone()));
        self.apply([Watched::ListStarted].into_iter().chain(listed).chain([Watched::ListEnded]), driver, now);
    }

    fn apply(&mut self, events: impl Iterator<Item = Watched<PodView>>, driver: &mut Driver, now: Instant) {
        for event in events {
            let mut changes = self.mirror.apply(event);
            // The cache's order is random.
            changes.sort_by_key(|(Change::Seen(pod) | Change::Left(pod) | Change::Missing(pod))| {
                pod.name.clone()
            });
            changes.iter().for_each(|change| driver.handle_change(change, now));
        }
    }
}
