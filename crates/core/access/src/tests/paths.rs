use ribs_wire::{sa::PathRecord, smp::PKeyTable};

use super::*;
use crate::paths::MAX_PATHS;

const MINUTE: u32 = 60_000;

impl Bench {
    fn ask(&self, token: u64, max_age_ms: u32) {
        let request = PathRequest { max_age_ms, ..path_request(7) };
        self.call(|access, client| access.query_path(client, token, &request)).unwrap();
    }

    fn give_path(&mut self, query: &Outgoing, dlid: u16) {
        let mut response = SaMad::from(query.mad);
        response.set_attribute(
            &response.attribute::<PathRecord>().with_dlid(dlid).with_mtu(Mtu::B1024),
        );
        self.answer(&Outgoing { mad: response.into(), ..query.clone() }, MadStatus::OK);
        self.run();
    }

    /// The LIDs that the client has been given.
    fn lids(&self) -> Vec<Result<u16>> {
        let lid = |heard| match heard {
            Heard::Path(_, path) => Some(path.map(|path| path.address.dlid)),
            _ => None,
        };
        self.listener.take().into_iter().filter_map(lid).collect()
    }

    /// With the path to LID 7 known.
    fn knowing() -> Self {
        let mut bench = Self::active();
        bench.ask(1, 0);
        let query = bench.run_for_one();
        bench.give_path(&query, 7);
        assert_eq!(bench.lids(), [Ok(7)]);
        bench
    }

    /// How often the administrator is asked, and what comes of its silence.
    fn ask_in_vain(&mut self, max_age_ms: u32) -> (usize, Vec<Result<u16>>) {
        self.ask(1, max_age_ms);
        let queries = self.run().len() + [(); 3].map(|()| self.after(TIMEOUT)).concat().len();
        (queries, self.lids())
    }
}

#[test]
fn a_path_to_another_port_is_no_answer() {
    let mut bench = Bench::active();
    bench.ask(1, 0);
    let query = bench.run_for_one();
    let mut astray = SaMad::from(query.mad);
    astray.set_attribute(&PathRecord::ZERO);
    bench.give_path(&Outgoing { mad: astray.into(), ..query.clone() }, 8);
    assert_eq!(bench.lids(), []);
    bench.give_path(&query, 7);
    assert_eq!(bench.lids(), [Ok(7)]);
}

#[test]
fn a_known_path_is_given_without_asking_unless_it_is_too_old() {
    let mut bench = Bench::knowing();
    assert_eq!(bench.ask_in_vain(MINUTE), (0, vec![Ok(7)]));
    bench.after(Duration::from_secs(60));
    for (max_age, lid) in [(MINUTE, 8), (0, 9)] {
        bench.ask(1, max_age);
        let query = bench.run_for_one();
        bench.give_path(&query, lid);
        assert_eq!(bench.lids(), [Ok(lid)]);
        assert_eq!(bench.ask_in_vain(MINUTE), (0, vec![Ok(lid)]));
    }
}

#[test]
fn a_known_path_stands_in_while_no_administrator_answers() {
    let mut bench = Bench::knowing();
    bench.after(Duration::from_secs(3600));
    assert_eq!(bench.ask_in_vain(MINUTE), (3, vec![Ok(7)]));
    assert_eq!(bench.ask_in_vain(0), (3, vec![Err(Status::TIMEOUT)]));
}

#[test]
fn a_new_manager_puts_paths_in_doubt_and_a_new_address_ends_them() {
    let events: [(fn(&mut Bench), _); 5] = [
        (|bench| _ = bench.configure(|info| info.with_master_sm_lid(2)), Ok(7)),
        (|bench| _ = bench.configure(|info| info.with_client_reregister(true)), Ok(7)),
        (|bench| _ = bench.configure(|info| info.with_lid(5)), Err(Status::TIMEOUT)),
        (|bench| bench.report(EventKind::PORT_DOWN, 1), Err(Status::TIMEOUT)),
        (
            |bench| bench.arrive(SM_LID, Smp::set(1, &PKeyTable([0x12.into(); _]))),
            Err(Status::TIMEOUT),
        ),
    ];
    for (event, outcome) in events {
        let mut bench = Bench::knowing();
        event(&mut bench);
        bench.run();
        assert_eq!(bench.ask_in_vain(MINUTE), (3, vec![outcome]));
    }
}

#[test]
fn a_path_that_the_administrator_denies_is_forgotten() {
    let mut bench = Bench::knowing();
    bench.ask(1, 0);
    let query = bench.run_for_one();
    bench.answer(&query, MadStatus::SA_NO_RECORDS);
    bench.run();
    assert_eq!(bench.lids(), [Err(Status::NOT_FOUND)]);
    assert_eq!(bench.ask_in_vain(MINUTE), (3, vec![Err(Status::TIMEOUT)]));
}

#[test]
fn questions_for_one_path_share_a_query_which_outlives_the_first_of_them() {
    let mut bench = Bench::active();
    (1..=3).for_each(|token| bench.ask(token, 0));
    let query = bench.run_for_one();
    bench.ask(4, MINUTE);
    bench.call(|access, client| access.cancel(client, 1));
    assert!(bench.run().is_empty());
    assert_eq!(bench.after(TIMEOUT).len(), 1);
    // The query that is out may have been answered before whatever made this client ask.
    bench.ask(5, 0);
    let fresh = bench.run_for_one();
    bench.give_path(&query, 7);
    assert_eq!(bench.lids(), [Err(Status::CANCELLED), Ok(7), Ok(7), Ok(7)]);
    bench.give_path(&fresh, 8);
    assert_eq!(bench.lids(), [Ok(8)]);
}

#[test]
fn the_oldest_path_gives_way() {
    let mut bench = Bench::knowing();
    for service_id in 1..=MAX_PATHS as u64 {
        if service_id == MAX_PATHS as u64 {
            bench.lids();
            assert_eq!(bench.ask_in_vain(MINUTE), (0, vec![Ok(7)]));
        }
        let request = PathRequest { service_id, ..path_request(7) };
        bench.call(|access, client| access.query_path(client, 1, &request)).unwrap();
        let query = bench.run_for_one();
        bench.give_path(&query, 8);
    }
    bench.lids();
    assert_eq!(bench.ask_in_vain(MINUTE), (3, vec![Err(Status::TIMEOUT)]));
}
