//! A segment is one file of a log. It holds consecutive records, each with a header of six 32-bit
//! little-endian fields.
//!
//! | Field | Meaning |
//! |---|---|
//! | marker | `SLR1`, by which a reader finds the next record after damage |
//! | state | All ones once the record is finished. The only field that is ever overwritten |
//! | length | Size in bytes of the payload, which follows the header |
//! | count | How many traces or spans the payload has |
//! | payload's checksum | CRC-32 |
//! | header's checksum | CRC-32 of the three preceding fields, initialised with the segment's seed |
//!
//! The seed prevents a forged record, embedded in a span by a sender, from being read as a real one.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

const MARKER: [u8; 4] = *b"SLR1";
const FINISHED: [u8; 4] = [0xff; 4];
const STATE_OFFSET: u64 = 4;
const HEADER_BYTES: usize = 24;
const SEARCH_BYTES: usize = 64 << 10;

pub(super) struct Segment<'a> {
    pub(super) file: &'a File,
    pub(super) seed: u32,
}

/// Where a record is, and what its header says.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Entry {
    offset: u64,
    length: u32,
    pub(super) count: u32,
    checksum: u32,
}

#[derive(Default)]
pub(super) struct Index {
    pub(super) unfinished: Vec<Entry>,
    /// The number of byte ranges that are not valid records. Each stands for at least one lost record.
    pub(super) gaps: u64,
}

impl Entry {
    pub(super) fn end(self) -> u64 {
        self.offset + HEADER_BYTES as u64 + u64::from(self.length)
    }
}

impl Segment<'_> {
    /// Writes a record whose payload is the concatenation of `parts`.
    pub(super) fn write(&self, offset: u64, parts: &[&[u8]], count: u32) -> io::Result<Entry> {
        let mut checksum = crc32fast::Hasher::new();
        parts.iter().for_each(|part| checksum.update(part));
        let length: usize = parts.iter().map(|part| part.len()).sum();
        let entry = Entry {
            offset,
            length: length.try_into().map_err(io::Error::other)?,
            count,
            checksum: checksum.finalize(),
        };
        let numbers = [entry.length, entry.count, entry.checksum].map(u32::to_le_bytes);
        let own_checksum = self.checksum(numbers.as_flattened()).to_le_bytes();
        let header = [&MARKER, &[0; 4], numbers.as_flattened(), &own_checksum].concat();
        let mut position = offset;
        for part in [&header[..]].iter().chain(parts) {
            self.file.write_all_at(part, position)?;
            position += part.len() as u64;
        }
        Ok(entry)
    }

    /// Fails with `InvalidData` if the payload does not match its checksum.
    pub(super) fn read(&self, entry: Entry) -> io::Result<Vec<u8>> {
        let mut payload = vec![0; entry.length as usize];
        (self.file).read_exact_at(&mut payload, entry.offset + HEADER_BYTES as u64)?;
        if crc32fast::hash(&payload) != entry.checksum {
            return Err(io::Error::new(
                io::ErrorKind::InvalidData,
                "its checksum is wrong",
            ));
        }
        Ok(payload)
    }

    pub(super) fn mark_finished(&self, entry: Entry) -> io::Result<()> {
        (self.file).write_all_at(&FINISHED, entry.offset + STATE_OFFSET)
    }

    /// Reads only the headers, unless one is damaged.
    pub(super) fn index(&self) -> io::Result<Index> {
        let size = self.file.metadata()?.len();
        let (mut index, mut offset) = (Index::default(), 0);
        let mut header = [0; HEADER_BYTES];
        while offset < size {
            let read = self.file.read_at(&mut header, offset)?;
            if let Some(entry) = self.parse(&header[..read], offset, size) {
                let is_finished = header[STATE_OFFSET as usize..].starts_with(&FINISHED);
                index.unfinished.extend((!is_finished).then_some(entry));
                offset = entry.end();
            } else {
                index.gaps += 1;
                offset = self.next_record(offset + 1, size)?;
            }
        }
        Ok(index)
    }

    /// The offset of the first whole record at or after `start`, or else `size`.
    fn next_record(&self, start: u64, size: u64) -> io::Result<u64> {
        let mut window = vec![0; SEARCH_BYTES + HEADER_BYTES];
        for start in (start..size).step_by(SEARCH_BYTES) {
            let read = self.file.read_at(&mut window, start)?;
            let window = &window[..read];
            let found = memchr::memmem::find_iter(window, &MARKER)
                .find_map(|at| self.parse(&window[at..], start + at as u64, size));
            if let Some(entry) = found {
                return Ok(entry.offset);
            }
        }
        Ok(size)
    }

    /// Parses the header at the start of `bytes`. `None` if it is invalid or the record extends past `size`.
    fn parse(&self, bytes: &[u8], offset: u64, size: u64) -> Option<Entry> {
        let (numbers, _) = bytes.get(..HEADER_BYTES)?.as_chunks::<4>();
        let number = |position: usize| u32::from_le_bytes(numbers[position]);
        let entry = Entry {
            offset,
            length: number(2),
            count: number(3),
            checksum: number(4),
        };
        let is_sound =
            numbers[0] == MARKER && number(5) == self.checksum(numbers[2..5].as_flattened());
        (is_sound && entry.end() <= size).then_some(entry)
    }

    fn checksum(&self, numbers: &[u8]) -> u32 {
        let mut checksum = crc32fast::Hasher::new_with_initial(self.seed);
        checksum.update(numbers);
        checksum.finalize()
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::sample::Index as Position;

    use super::*;

    fn write_all(segment: &Segment<'_>, payloads: &[Vec<u8>]) -> Vec<Entry> {
        let mut offset = 0;
        let write = |payload: &Vec<u8>| {
            let entry = segment.write(offset, &[payload], 1).unwrap();
            offset = entry.end();
            entry
        };
        payloads.iter().map(write).collect()
    }

    /// Returns the readable payloads, and the number of gaps and damaged records.
    fn read_all(segment: &Segment<'_>) -> (Vec<Vec<u8>>, u64) {
        let index = segment.index().unwrap();
        let read =
            Vec::from_iter((index.unfinished.iter()).filter_map(|&entry| segment.read(entry).ok()));
        let damaged = index.gaps + (index.unfinished.len() - read.len()) as u64;
        (read, damaged)
    }

    fn payloads() -> impl Strategy<Value = Vec<Vec<u8>>> {
        let payload = (
            "(SLR1|a|\\x00){0,9}",
            prop_oneof![9 => Just(1), 1 => Just(9000)],
        );
        vec(
            payload.prop_map(|(text, repeats)| text.repeat(repeats).into_bytes()),
            1..8,
        )
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_flipped_bit_costs_at_most_its_record(mut payloads in payloads(), hit: Position, at: Position, bit in 0..8u8) {
            let file = tempfile::tempfile().unwrap();
            let segment = Segment { file: &file, seed: 7 };
            let hit = hit.index(payloads.len());
            let entry = write_all(&segment, &payloads)[hit];
            let within = at.index((entry.end() - entry.offset) as usize) as u64;
            let mut byte = [0];
            file.read_exact_at(&mut byte, entry.offset + within).unwrap();
            file.write_all_at(&[byte[0] ^ (1 << bit)], entry.offset + within).unwrap();

            let is_harmless = (STATE_OFFSET..STATE_OFFSET + 4).contains(&within);
            if !is_harmless {
                payloads.remove(hit);
            }
            prop_assert_eq!(read_all(&segment), (payloads, u64::from(!is_harmless)));
        }

        #[test]
        fn a_torn_tail_costs_only_the_record_that_was_being_written(mut payloads in payloads(), at: Position) {
            let file = tempfile::tempfile().unwrap();
            let segment = Segment { file: &file, seed: 7 };
            let entries = write_all(&segment, &payloads);
            let size = at.index(file.metadata().unwrap().len() as usize) as u64;
            file.set_len(size).unwrap();

            payloads.truncate(entries.iter().filter(|entry| entry.end() <= size).count());
            let is_torn = entries.iter().all(|entry| entry.offset != size);
            prop_assert_eq!(read_all(&segment), (payloads, u64::from(is_torn)));
        }
    }

    #[test]
    fn a_finished_record_and_one_inside_a_payload_are_not_read() {
        let [theirs, ours] = [(); 2].map(|()| tempfile::tempfile().unwrap());
        let forged = Segment {
            file: &theirs,
            seed: 1,
        }
        .write(0, &[b"forged"], 1)
        .unwrap();
        let mut bytes = vec![0; forged.end() as usize];
        theirs.read_exact_at(&mut bytes, 0).unwrap();

        let segment = Segment {
            file: &ours,
            seed: 2,
        };
        let entries = write_all(&segment, &[bytes, b"sent".into(), b"kept".into()]);
        ours.write_all_at(b"?", 0).unwrap();
        segment.mark_finished(entries[1]).unwrap();
        assert_eq!(read_all(&segment), (vec![b"kept".to_vec()], 1));
    }
}
