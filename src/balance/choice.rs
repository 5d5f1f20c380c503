//! Which worker should accept a connection.
#![forbid(unsafe_code)]

/// The most by which workers may differ while connections come and go. Handing one over costs
/// about half as much as serving it, which is worth it only for those that last.
const MAX_CHURN_SLACK: u64 = 64;

/// What one worker knows of another.
#[derive(Clone, Copy, Debug)]
pub struct Load {
    pub connections: u64,
    /// False before it starts, once it shuts down, and while it is short of connections or descriptors.
    pub can_accept: bool,
    /// False if it is stopped, dead or in a long handler.
    pub is_responsive: bool,
    pub is_polling: bool,
    pub is_saturated: bool,
}

impl Load {
    fn is_available(&self) -> bool {
        self.can_accept && self.is_responsive
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum Choice {
    /// And go on doing so while this worker holds no more than `up_to` connections.
    Accept {
        up_to: u64,
    },
    HandTo(usize),
}

/// For a listener that all workers share. `churn` is how many of this worker's connections have
/// closed lately.
///
/// Workers with time to spare come before saturated ones. Among equals, one accepts while it holds
/// no more than the emptiest, plus one, plus a sixteenth.
pub fn choose(me: Load, others: impl Iterator<Item = (usize, Load)>, churn: u64) -> Choice {
    let available = others.filter(|(_, load)| load.is_available());
    let Some((worker, best)) =
        available.min_by_key(|(_, load)| (load.is_saturated, load.connections))
    else {
        return Choice::Accept { up_to: u64::MAX };
    };
    let up_to = best.connections + 1 + best.connections / 16 + churn.min(MAX_CHURN_SLACK);
    match (me.is_saturated, best.is_saturated) {
        _ if !me.can_accept => Choice::HandTo(worker),
        (true, false) => Choice::HandTo(worker),
        (false, true) => Choice::Accept { up_to: u64::MAX },
        _ if me.connections <= up_to => Choice::Accept { up_to },
        _ => Choice::HandTo(worker),
    }
}

/// For a worker so full that it would drop the connection. Even one that may be stuck is a better bet.
pub fn instead_of_dropping(others: impl Iterator<Item = (usize, Load)>) -> Option<usize> {
    let with_room = others.filter(|(_, load)| load.can_accept);
    with_room.min_by_key(|(_, load)| !load.is_responsive).map(|(worker, _)| worker)
}

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum Relief {
    Needed,
    NotNeeded,
    /// Not needed, but the owner is asleep and may not know of the connection.
    WakeOwner,
}

/// For a worker's own socket under `reuseport`. An owner that keeps up keeps its connections.
pub fn relief(owner: Load, neighbour: Load) -> Relief {
    let is_needed = !owner.is_available() || owner.is_saturated && !neighbour.is_saturated;
    match owner.is_polling {
        _ if is_needed && neighbour.is_available() => Relief::Needed,
        true => Relief::WakeOwner,
        false => Relief::NotNeeded,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CALM: Load = Load {
        connections: 0,
        can_accept: true,
        is_responsive: true,
        is_polling: false,
        is_saturated: false,
    };
    const SATURATED: Load = Load { is_saturated: true, ..CALM };
    const UNAVAILABLE: [Load; 2] =
        [Load { can_accept: false, ..CALM }, Load { is_responsive: false, ..CALM }];

    fn holding(connections: u64) -> Load {
        Load { connections, ..CALM }
    }

    fn hands_to(me: Load, others: &[Load], churn: u64) -> Option<usize> {
        match choose(me, others.iter().copied().enumerate(), churn) {
            Choice::Accept { .. } => None,
            Choice::HandTo(worker) => Some(worker),
        }
    }

    #[test]
    fn a_worker_accepts_up_to_the_emptiest_plus_one_plus_a_sixteenth() {
        let others = [holding(200), holding(160), holding(161)];
        assert_eq!([171, 172].map(|mine| hands_to(holding(mine), &others, 0)), [None, Some(1)]);
    }

    #[test]
    fn short_connections_are_not_worth_handing_over() {
        let outcomes = [(30, 0), (30, 500), (66, 500)]
            .map(|(mine, churn)| hands_to(holding(mine), &[CALM], churn));
        assert_eq!(outcomes, [Some(0), None, Some(0)]);
    }

    #[test]
    fn time_to_spare_counts_for_more_than_connections() {
        assert_eq!(hands_to(SATURATED, &[SATURATED, holding(900)], 0), Some(1));
        assert_eq!(hands_to(holding(900), &[SATURATED], 0), None);
        assert_eq!(hands_to(Load { connections: 9, ..SATURATED }, &[SATURATED], 0), Some(0));
    }

    #[test]
    fn nothing_is_handed_to_a_worker_that_cannot_take_it() {
        assert_eq!(hands_to(Load { connections: 900, ..SATURATED }, &UNAVAILABLE, 0), None);
        assert!(
            UNAVAILABLE.iter().all(|&neighbour| relief(SATURATED, neighbour) == Relief::NotNeeded)
        );
    }

    #[test]
    fn a_full_worker_leaves_a_connection_to_any_that_has_room() {
        let [no_room, stuck] = UNAVAILABLE;
        let among = |others: &[Load]| instead_of_dropping(others.iter().copied().enumerate());
        assert_eq!(among(&[no_room]), None);
        assert_eq!(among(&[no_room, stuck]), Some(1));
        assert_eq!(among(&[no_room, stuck, SATURATED]), Some(2));
    }

    #[test]
    fn whoever_is_handed_a_connection_accepts_it() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..10_000 {
            let loads =
                [(); 5].map(|()| Load { is_saturated: random.bool(), ..holding(random.u64(..40)) });
            let choice_of = |me: usize| {
                choose(loads[me], loads.into_iter().enumerate().filter(|other| other.0 != me), 0)
            };
            if let Choice::HandTo(worker) = choice_of(0) {
                assert!(matches!(choice_of(worker), Choice::Accept { .. }), "{loads:?}");
            }
        }
    }

    #[test]
    fn an_owner_that_keeps_up_keeps_its_connections() {
        assert_eq!(relief(holding(900), CALM), Relief::NotNeeded);
        assert_eq!(relief(Load { is_polling: true, ..CALM }, CALM), Relief::WakeOwner);
        assert_eq!(relief(SATURATED, SATURATED), Relief::NotNeeded);
        assert_eq!(relief(SATURATED, CALM), Relief::Needed);
        assert!(UNAVAILABLE.iter().all(|&owner| relief(owner, SATURATED) == Relief::Needed));
    }
}
