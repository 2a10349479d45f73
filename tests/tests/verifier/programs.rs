//! Processes, against the device that `faulty.sys` offers them.

#![expect(unsafe_code, reason = "programs touch the memory that the driver maps")]

use std::{
    rc::Rc,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::Duration,
};

use anyhow::Result;
use ribs_sim::{MachineId, Options, World};
use ribs_sim_kernel::{FileHandle, Process, ProcessOptions, Task};

use crate::{build, engine::Engine, install};

ribs_wdk_abi::constants! {
    i32: STATUS_ACCESS_DENIED, STATUS_ACCESS_VIOLATION, STATUS_CANCELLED,
        STATUS_INSUFFICIENT_RESOURCES, STATUS_INVALID_HANDLE, STATUS_OBJECT_NAME_NOT_FOUND;
}

const PATH: &str = r"\\.\Faulty";
const PAGE: usize = 4096;
const MOMENT: Duration = Duration::from_millis(1);
/// A register that only remembers what is written to it.
const SCRATCH: u64 = 64;
const ADMINISTRATOR: ProcessOptions =
    ProcessOptions { administrator: true, is_32_bit: false, host_memory: false };

/// As in `programs.c`.
#[derive(Clone, Copy)]
enum Function {
    Lock,
    ViewMemory,
    ViewRegisters,
    Wait,
    Replace,
    Mark,
    Raise,
}

/// A process with the device open.
#[derive(Clone, Copy)]
struct Client(Process, FileHandle);

impl Client {
    fn ask(self, function: Function, address: u64, timeout: Option<Duration>) -> Result<u64, i32> {
        let (code, mut output) = (0x22_0000 | (function as u32) << 2, [0; 16]);
        self.0.control(self.1, code, &address.to_le_bytes(), &mut output, timeout)?;
        Ok(u128::from_le_bytes(output) as u64)
    }

    fn call(self, function: Function, address: u64) -> Result<u64, i32> {
        self.ask(function, address, Some(MOMENT))
    }

    fn page(self) -> u64 {
        self.0.allocate(PAGE, true) as u64
    }
}

fn load(address: u64) -> u32 {
    // SAFETY: the address is in a process's address space, where a fault is the process's.
    unsafe { (address as *const u32).read_volatile() }
}

fn store(address: u64, value: u32) {
    // SAFETY: as above.
    unsafe { (address as *mut u32).write_volatile(value) }
}

struct Rig {
    world: World,
    machine: MachineId,
    card: String,
    client: Client,
}

impl Rig {
    fn with(fault: &str, options: Options, process: ProcessOptions) -> Result<Self> {
        let (mut world, machine) = install(build::faulty(), fault, options)?;
        let card = world.finish(&world[machine].plug(Box::new(Engine::new())))?;
        let process = world[machine].create_process("client", process);
        let opening = world[machine].spawn_in(process, "main", move || process.open(PATH));
        let client =
            Client(process, world.finish(&opening)?.expect("an administrator may open it"));
        Ok(Self { world, machine, card, client })
    }

    fn new(seed: u64) -> Result<Self> {
        Self::with("Serve", Options { seed, ..Options::default() }, ADMINISTRATOR)
    }

    fn spawn<T: 'static>(&self, body: impl FnOnce(Client) -> T + 'static) -> Task<T> {
        let client = self.client;
        self.world[self.machine].spawn_in(client.0, "thread", move || body(client))
    }

    fn run<T: 'static>(&mut self, body: impl FnOnce(Client) -> T + 'static) -> Result<T> {
        let task = self.spawn(body);
        self.world.finish(&task)
    }

    fn restart(&mut self) -> Result<()> {
        Ok(self.world.finish(&self.world[self.machine].restart(&self.card))??)
    }

    fn kill(&mut self) -> Result<()> {
        self.world.finish(&self.world[self.machine].kill(self.client.0))
    }

    fn end(mut self) -> Result<World> {
        self.kill()?;
        self.world.unload().map(|()| self.world)
    }
}

/// Makes each kind of request that leaves something to clean up, and has it cleaned up.
pub fn live(fault: &str, options: Options) -> Result<World> {
    let mut rig = Rig::with(fault, options, ADMINISTRATOR)?;
    let ask = |functions: &'static [Function]| {
        move |client: Client| functions.iter().for_each(|&it| _ = client.call(it, client.page()))
    };
    rig.run(ask(&[Function::Lock, Function::ViewMemory, Function::ViewRegisters]))?;
    rig.restart()?;
    rig.run(ask(&[Function::ViewRegisters, Function::Wait]))?;
    rig.world.finish(&rig.world[rig.machine].sleep())??;
    rig.world.finish(&rig.world[rig.machine].wake())?;
    rig.spawn(|client| client.ask(Function::Wait, client.page(), None));
    rig.world.run_for(MOMENT)?;
    rig.run(|Client(process, handle)| process.close(handle))?;
    rig.end()
}

#[test]
fn without_a_fault_the_driver_serves_programs() -> Result<()> {
    (0..10).try_for_each(|seed| live("Serve", Options { seed, ..Options::default() }).map(drop))
}

#[test]
fn an_open_needs_the_name_and_the_right_and_a_request_the_handle() -> Result<()> {
    let mut rig = Rig::new(0)?;
    let Client(_, foreign) = rig.client;
    let user = rig.world[rig.machine].create_process("user", ProcessOptions::default());
    let task = rig.world[rig.machine].spawn_in(user, "main", move || {
        let opens = [PATH, r"\\.\faulty\inside", r"\\.\Other"].map(|path| user.open(path).err());
        (opens, Client(user, foreign).call(Function::Raise, 0))
    });
    let refusals = [STATUS_ACCESS_DENIED, STATUS_ACCESS_DENIED, STATUS_OBJECT_NAME_NOT_FOUND];
    assert_eq!(rig.world.finish(&task)?, (refusals.map(Some), Err(STATUS_INVALID_HANDLE)));
    rig.end().map(drop)
}

#[test]
fn an_exception_meets_filters_then_termination_handlers_then_its_handler() -> Result<()> {
    assert_eq!(Rig::new(0)?.run(|client| client.call(Function::Raise, 0))?, Ok(0x1234));
    Ok(())
}

#[test]
fn only_a_process_s_own_writable_memory_can_be_locked() -> Result<()> {
    static CONSTANT: [u8; PAGE] = [1; PAGE];
    for host_memory in [false, true] {
        let options = ProcessOptions { host_memory, ..ADMINISTRATOR };
        let mut rig = Rig::with("Serve", Options::default(), options)?;
        let other = rig.world[rig.machine].create_process("other", options);
        let image = rig.world[rig.machine].images()[0].base() as u64;
        let mut vector = vec![0_u8; PAGE];
        let host = vector.as_mut_ptr() as u64;
        rig.run(move |client| {
            let (freed, read_only) = (client.page(), client.0.allocate(PAGE, false) as u64);
            client.0.free(freed as *mut u8);
            let (foreign, constant) = (other.allocate(PAGE, true) as u64, CONSTANT.as_ptr() as u64);
            for bad in [0, u64::MAX, freed, read_only, client.page() + 1, foreign, constant, image]
            {
                assert_eq!(
                    client.call(Function::Lock, bad),
                    Err(STATUS_ACCESS_VIOLATION),
                    "{bad:#x}"
                );
            }
            assert_eq!(client.call(Function::Lock, host).is_ok(), host_memory);
        })?;
        rig.end()?;
    }
    Ok(())
}

#[test]
fn a_lack_of_memory_raises_too() -> Result<()> {
    let mut rig = Rig::new(0)?;
    for (function, routine) in [
        (Function::Lock, "MmProbeAndLockPages"),
        (Function::ViewMemory, "MmMapLockedPagesSpecifyCache"),
    ] {
        rig.world[rig.machine].fail_allocation(0).only_where(move |site| site.routine == routine);
        let result = rig.run(move |client| client.call(function, client.page()))?;
        assert_eq!(result, Err(STATUS_INSUFFICIENT_RESOURCES));
    }
    rig.end().map(drop)
}

#[test]
fn views_reach_the_kernel_s_memory_and_the_card_until_they_are_replaced() -> Result<()> {
    let options = ProcessOptions { is_32_bit: true, ..ADMINISTRATOR };
    let mut rig = Rig::with("Serve", Options::default(), options)?;
    let (memory, registers) = rig.run(|client| {
        let (locked, memory) = (client.page(), client.call(Function::ViewMemory, 0).unwrap());
        let registers = client.call(Function::ViewRegisters, 0).unwrap();
        assert!((locked | memory | registers) < 1 << 31);
        store(memory, 7);
        client.call(Function::Lock, locked).unwrap();
        client.call(Function::Mark, 0).unwrap();
        assert_eq!(load(locked), 0x707);
        store(registers + SCRATCH, 5);
        (memory, registers + SCRATCH)
    })?;
    rig.world[rig.machine].trap_bar(0, false);
    rig.run(move |_| store(registers, 6))?;
    rig.world[rig.machine].trap_bar(0, true);
    assert_eq!(rig.run(move |_| load(registers))?, 5);
    rig.run(|client| client.call(Function::Replace, 0))?.unwrap();
    assert_eq!(rig.run(move |_| (load(memory), load(registers)))?, (0, 0));
    rig.end().map(drop)
}

#[test]
fn a_fault_crashes_a_process_unless_its_handler_has_it_retried() -> Result<()> {
    static FAULTS: AtomicUsize = AtomicUsize::new(0);
    let mut rig = Rig::new(0)?;
    let view = rig.run(|client| client.call(Function::ViewMemory, 0))?.unwrap();
    rig.restart()?;
    let task = rig.spawn(move |client| {
        client.0.on_fault(|_| FAULTS.fetch_add(1, Relaxed) < 2);
        store(view, 1);
    });
    rig.world.run_for(MOMENT)?;
    let machine = &rig.world[rig.machine];
    assert_eq!(machine.crash(rig.client.0), Some(format!("an access violation at {view:#x}")));
    assert!(machine.has_exited(rig.client.0) && !task.is_finished());
    assert_eq!(FAULTS.load(Relaxed), 3);
    rig.world.unload()
}

#[test]
fn a_doorbell_may_race_with_its_revocation() -> Result<()> {
    static FAULTS: AtomicUsize = AtomicUsize::new(0);
    for seed in 0..10 {
        let mut rig = Rig::new(seed)?;
        let doorbell =
            rig.run(|client| client.call(Function::ViewRegisters, 0))?.unwrap() + SCRATCH;
        let ringing = rig.spawn(move |client| {
            client.0.on_fault(|_| FAULTS.fetch_add(1, Relaxed) < 10_000);
            (1..=300).for_each(|value| store(doorbell, value));
            load(doorbell)
        });
        rig.run(|client| client.call(Function::Replace, 0))?.unwrap();
        assert_eq!(rig.world.finish(&ringing)?, 300);
        rig.end()?;
    }
    assert_ne!(FAULTS.load(Relaxed), 0, "no store came between the unmapping and the new pages");
    Ok(())
}

#[test]
fn a_killed_thread_runs_and_drops_nothing_more() -> Result<()> {
    let mut rig = Rig::new(0)?;
    assert_eq!(rig.run(|client| client.call(Function::Wait, 0))?, Err(STATUS_CANCELLED));
    let held = Rc::new(());
    let bodies: [fn(Client); 3] = [
        |client| _ = client.ask(Function::Wait, 0, None),
        |client| client.0.sleep(Duration::MAX),
        |client| {
            let doorbell = client.call(Function::ViewRegisters, 0).unwrap() + SCRATCH;
            loop {
                store(doorbell, 1);
            }
        },
    ];
    let tasks = bodies.map(|body| {
        let held = held.clone();
        rig.spawn(move |client| (body(client), drop(held)))
    });
    rig.world.run_for(MOMENT / 10)?;
    rig.kill()?;
    assert!(Rc::strong_count(&held) == 4 && !tasks.iter().any(Task::is_finished));
    rig.world.unload()
}

#[test]
fn a_thread_is_suspended_only_outside_critical_regions() -> Result<()> {
    let mut rig = Rig::new(0)?;
    let marks = rig.run(|client| {
        store(client.call(Function::ViewMemory, 0).unwrap(), 1);
        client.call(Function::Lock, client.page()).unwrap()
    })?;
    let marking = rig.spawn(|client| client.call(Function::Mark, 0));
    rig.world.run_for(MOMENT)?;
    rig.world[rig.machine].suspend(rig.client.0);
    assert_eq!(load(marks), 0);
    rig.world.run_for(Duration::from_secs(400))?;
    assert_eq!(load(marks), 1);
    rig.world[rig.machine].resume(rig.client.0);
    rig.world.finish(&marking)?.unwrap();
    assert_eq!(load(marks), 0x101);
    rig.end().map(drop)
}

#[test]
fn an_open_file_outlives_its_owner_and_keeps_its_driver_loaded() -> Result<()> {
    let mut rig = Rig::new(0)?;
    let heir = rig.world[rig.machine].create_process("heir", ProcessOptions::default());
    let handle = rig.run(move |client| {
        client.call(Function::Lock, client.page()).unwrap();
        client.0.duplicate(client.1, heir)
    })?;
    rig.kill()?;
    let Rig { mut world, machine, card, .. } = rig;
    let bases = |world: &World| world[machine].images().iter().map(|it| it.base()).collect();
    let loaded: Vec<_> = bases(&world);
    world.finish(&world[machine].disable(&card))??;
    world.finish(&world[machine].enable(&card))??;
    world.finish(&world[machine].disable(&card))??;
    assert_eq!(bases(&world), loaded);
    world.finish(&world[machine].spawn_in(heir, "main", move || heir.close(handle)))?;
    world.run_for(MOMENT)?;
    assert_eq!(bases(&world), [0usize; 0]);
    Ok(())
}
