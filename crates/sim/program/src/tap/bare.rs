//! The least that a program can do between two TAP devices, to compare the simulation with.

use std::{io, process::Child, time::Duration};

use rustix::event::{PollFd, PollFlags, poll};

use super::{
    bridge::{BUFFER, CHAIN},
    device::Tap,
};

/// How often an idle relay looks whether the command has ended.
const PATIENCE: Duration = Duration::from_millis(100);

/// Copies frames from each device to the other until `child` has ended or a device has gone.
pub fn relay([first, second]: [&Tap; 2], child: &mut Child) -> anyhow::Result<()> {
    let mut buffer = vec![0; BUFFER];
    while child.try_wait()?.is_none() {
        let mut polls = [first, second].map(|tap| PollFd::new(tap, PollFlags::IN));
        match poll(&mut polls, Some(&PATIENCE.try_into()?)) {
            Ok(_) | Err(rustix::io::Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
        for (from, to) in [(first, second), (second, first)] {
            if let Err(error) = copy(from, to, &mut buffer) {
                return super::unless_deleted(from, error);
            }
        }
    }
    Ok(())
}

fn copy(from: &Tap, to: &Tap, buffer: &mut [u8]) -> io::Result<()> {
    for _ in 0..CHAIN {
        let Some(length) = from.read(buffer)? else { break };
        to.write(&buffer[..length])?;
    }
    Ok(())
}
