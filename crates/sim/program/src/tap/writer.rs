//! A thread that writes to a TAP device. The host's IP stack does its work inside each write, and
//! the simulation need not wait for that.

use std::{
    io,
    sync::{
        Arc,
        mpsc::{SyncSender, sync_channel},
    },
    thread::{self, JoinHandle},
};

use ribs_sim_base::buffers;

/// How many batches may wait before the simulation does.
const BACKLOG: usize = 4;

type Batch = Vec<Arc<Vec<u8>>>;
type Thread = JoinHandle<io::Result<()>>;

pub struct Writer(Option<(SyncSender<Batch>, Thread)>);

impl Writer {
    pub fn new(
        mut write: impl FnMut(&[u8]) -> io::Result<()> + Send + 'static,
    ) -> io::Result<Self> {
        let (sender, batches) = sync_channel::<Batch>(BACKLOG);
        let work = move || {
            let mut frames = batches.into_iter().flatten();
            frames.try_for_each(|frame| write(&frame).map(|()| buffers::release(frame)))
        };
        Ok(Self(Some((sender, thread::Builder::new().spawn(work)?))))
    }

    /// Has `frames` written after all earlier ones. An error is that of an earlier write, which was
    /// the last.
    pub fn write(&mut self, frames: Batch) -> io::Result<()> {
        let Some((sender, thread)) = &self.0 else { return Ok(()) };
        let has_ended = thread.is_finished() || !frames.is_empty() && sender.send(frames).is_err();
        if has_ended { self.finish() } else { Ok(()) }
    }

    /// Waits until all has been written, and writes nothing from then on.
    pub fn finish(&mut self) -> io::Result<()> {
        let Some((sender, thread)) = self.0.take() else { return Ok(()) };
        drop(sender);
        thread.join().expect("writing does not panic")
    }
}

#[test]
fn frames_are_written_in_order_up_to_an_error_which_is_reported() {
    let (sender, written) = std::sync::mpsc::channel();
    let write = move |frame: &[u8]| match frame {
        [100] => Err(io::Error::other("gone")),
        _ => sender.send(frame[0]).map_err(io::Error::other),
    };
    let mut writer = Writer::new(write).unwrap();
    let pair = |first| vec![vec![first].into(), vec![first + 1].into()];
    let outcome = (0..=100).step_by(2).try_for_each(|first| writer.write(pair(first)));
    assert_eq!(outcome.and_then(|()| writer.finish()).unwrap_err().to_string(), "gone");
    assert!(written.try_iter().eq(0..100));
}
