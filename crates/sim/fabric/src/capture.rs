//! A pcap file of ERF records, the one form in which Wireshark reads InfiniBand packets.

use std::{
    fs::File,
    io::{self, BufWriter},
    path::{Path, PathBuf},
    time::Duration,
};

use pcap_file::{
    DataLink,
    pcap::{PcapHeader, PcapPacket, PcapWriteError, PcapWriter},
};

const ERF_HEADER: u16 = 16;
const ERF_TYPE_INFINIBAND: u8 = 21;
const ERF_VARYING_LENGTH: u8 = 4;

pub struct Capture {
    path: PathBuf,
    /// After a failure, the first error.
    writer: io::Result<PcapWriter<BufWriter<File>>>,
}

impl Capture {
    pub fn create(path: &Path) -> io::Result<Self> {
        let header = PcapHeader { datalink: DataLink::ERF, ..PcapHeader::default() };
        let writer = File::create(path).and_then(|file| {
            let mut writer =
                PcapWriter::with_header(BufWriter::new(file), header).map_err(cause)?;
            // A full disk is better found before the run than after it.
            writer.flush().map_err(cause)?;
            Ok(writer)
        });
        Ok(Self { path: path.into(), writer: Ok(writer.map_err(|error| named(path, &error))?) })
    }

    pub fn record(&mut self, time: Duration, packet: &[u8]) {
        let Ok(writer) = &mut self.writer else { return };
        let fixed_point_time = ((time.as_nanos() << 32) / 1_000_000_000) as u64;
        let length = packet.len() as u16;
        let record = [
            &fixed_point_time.to_le_bytes()[..],
            &[ERF_TYPE_INFINIBAND, ERF_VARYING_LENGTH],
            &(ERF_HEADER + length).to_be_bytes(),
            &[0, 0],
            &length.to_be_bytes(),
            packet,
        ]
        .concat();
        let record = PcapPacket::new(time, record.len() as u32, record).map_err(io::Error::other);
        if let Err(error) = record.and_then(|record| writer.write_packet(&record).map_err(cause)) {
            self.writer = Err(error);
        }
    }

    pub fn finish(self) -> io::Result<()> {
        let flushed = self.writer.and_then(|mut writer| writer.flush().map_err(cause));
        flushed.map_err(|error| named(&self.path, &error))
    }
}

fn cause(error: PcapWriteError) -> io::Error {
    match error {
        PcapWriteError::Io(error) => error,
        other => io::Error::other(other),
    }
}

fn named(path: &Path, error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("cannot write the capture {path:?}: {error}"))
}
