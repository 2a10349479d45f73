//! The least that a program can do between two TAP devices, to compare the simulation with.

use std::{io, process::Child, sync::Arc, time::Duration};

use anyhow::Result;
use ribs_sim_base::buffers;
use rustix::event::{PollFd, PollFlags, poll};

use super::{bridge::CHAIN, device::Tap, unless_deleted, writer::Writer};

/// How often an idle relay looks whether the command has ended.
const PATIENCE: Duration = Duration::from_millis(100);

/// An error, and the index of the device that gave it.
type Failure = (usize, io::Error);

fn at(device: usize) -> impl Fn(io::Error) -> Failure {
    move |error| (device, error)
}

/// Copies frames from each device to the other until `child` has ended or a device has gone.
pub fn relay(taps: &[Arc<Tap>; 2], child: &mut Child) -> Result<()> {
    let mut buffer = vec![0; buffers::CAPACITY];
    watch(taps, child, |from, to| {
        for _ in 0..CHAIN {
            let Some(length) = taps[from].read(&mut buffer[..]).map_err(at(from))? else { break };
            taps[to].write(&buffer[..length]).map_err(at(to))?;
        }
        Ok(())
    })
}

/// The same with a [`Writer`] for each device, as the simulation has.
pub fn relay_with_threads(taps: &[Arc<Tap>; 2], child: &mut Child) -> Result<()> {
    let mut writers = [taps[0].writer()?, taps[1].writer()?];
    watch(taps, child, |from, to| {
        let frames = (0..CHAIN).map_while(|_| taps[from].take().transpose());
        let frames = frames.map(|frame| frame.map(Arc::new)).collect::<io::Result<_>>();
        writers[to].write(frames.map_err(at(from))?).map_err(at(to))
    })?;
    let mut ends = taps.iter().zip(writers.each_mut().map(Writer::finish));
    ends.try_for_each(|(tap, end)| end.or_else(|error| unless_deleted(tap, error)))
}

/// Has `copy` serve both directions whenever a device has frames.
fn watch(
    taps: &[Arc<Tap>; 2],
    child: &mut Child,
    mut copy: impl FnMut(usize, usize) -> Result<(), Failure>,
) -> Result<()> {
    while child.try_wait()?.is_none() {
        let mut polls = taps.each_ref().map(|tap| PollFd::new(tap, PollFlags::IN));
        match poll(&mut polls, Some(&PATIENCE.try_into()?)) {
            Ok(_) | Err(rustix::io::Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
        for (from, to) in [(0, 1), (1, 0)] {
            if let Err((device, error)) = copy(from, to) {
                return unless_deleted(&taps[device], error);
            }
        }
    }
    Ok(())
}
