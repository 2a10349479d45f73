//! A bounded queue from whose middle items can be removed, a few at a time.

use alloc::vec::Vec;

use crate::Result;

pub struct List<T> {
    /// It has room for `capacity`.
    nodes: Vec<Node<T>>,
    capacity: usize,
    first: Option<u32>,
    last: Option<u32>,
    /// The first of the nodes that have no item, which are chained too.
    free: Option<u32>,
    pushed: u64,
}

struct Node<T> {
    item: Option<T>,
    next: Option<u32>,
    /// Tells its item from any other that it has held.
    serial: u64,
}

/// How far a sifting has got: the node and the serial number of the last item that it kept.
#[derive(Clone, Copy, Default)]
pub struct Cursor(Option<(u32, u64)>);

impl<T> List<T> {
    pub fn new(capacity: usize) -> Result<Self> {
        let mut nodes = Vec::new();
        nodes.try_reserve_exact(capacity)?;
        Ok(Self { nodes, capacity, first: None, last: None, free: None, pushed: 0 })
    }

    /// `None` if it is full.
    pub fn push(&mut self, item: T) -> Option<()> {
        if self.free.is_none() && self.nodes.len() < self.capacity {
            self.free = Some(self.nodes.len() as u32);
            self.nodes.push(Node { item: None, next: None, serial: 0 });
        }
        let index = self.free?;
        self.pushed += 1;
        let node = Node { item: Some(item), next: None, serial: self.pushed };
        self.free = core::mem::replace(self.node(index)?, node).next;
        *self.link(self.last)? = Some(index);
        self.last = Some(index);
        Some(())
    }

    pub fn pop(&mut self) -> Option<T> {
        self.remove_after(None)
    }

    /// Goes on from `cursor` through `count` items, and drops those that `keep` refuses. `None` once
    /// it has come to the end. The list may change in any way between two calls.
    pub fn sift(
        &mut self,
        cursor: &mut Cursor,
        count: usize,
        mut keep: impl FnMut(&T) -> bool,
    ) -> Option<()> {
        cursor.0.take_if(|&mut (index, serial)| {
            self.node(index).is_none_or(|node| node.item.is_none() || node.serial != serial)
        });
        for _ in 0..count {
            let previous = cursor.0.map(|(index, _)| index);
            let index = (*self.link(previous)?)?;
            let node = self.node(index)?;
            if keep(node.item.as_ref()?) {
                cursor.0 = Some((index, node.serial));
            } else {
                self.remove_after(previous);
            }
        }
        Some(())
    }

    fn remove_after(&mut self, previous: Option<u32>) -> Option<T> {
        let index = (*self.link(previous)?)?;
        let free = self.free.replace(index);
        let next = core::mem::replace(&mut self.node(index)?.next, free);
        *self.link(previous)? = next;
        if next.is_none() {
            self.last = previous;
        }
        self.node(index)?.item.take()
    }

    /// Where the successor of a node is named, or with `None` the first.
    fn link(&mut self, previous: Option<u32>) -> Option<&mut Option<u32>> {
        match previous {
            Some(index) => Some(&mut self.node(index)?.next),
            None => Some(&mut self.first),
        }
    }

    fn node(&mut self, index: u32) -> Option<&mut Node<T>> {
        self.nodes.get_mut(index as usize)
    }
}
