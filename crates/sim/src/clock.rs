//! Happens-before between the accesses of a block, by vector clocks.
//!
//! Whatever touches memory is an agent that counts its own time. A warp's clock holds, for each agent, the latest time
//! that the warp is known to come after. Barriers and waits pass clocks on. A race is thus found in whichever order the
//! accesses happened to run.

/// An entry of a [`Clock`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Agent(usize);

impl Agent {
    /// Its time is how many releases the whole grid had made at the latest acquire.
    pub const ACQUIRED: Self = Self(0);
    /// Its time is 1 once the previous launch is known to have ended.
    pub const PREVIOUS_LAUNCH: Self = Self(1);

    /// The kinds are interleaved, so that a clock is only as long as its block needs.
    fn numbered(kind: usize, number: usize) -> Self {
        Self(2 + 6 * number + kind)
    }

    /// A warp's own loads and stores.
    pub fn warp(warp: usize) -> Self {
        Self::numbered(0, warp)
    }

    /// How far `fence.proxy.async` has made a warp's stores visible to TMA and wgmma.
    pub fn fenced(warp: usize) -> Self {
        Self::numbered(1, warp)
    }

    /// The wgmmas of a warp's warpgroup.
    pub fn wgmmas(warp: usize) -> Self {
        Self::numbered(2, warp / 4)
    }

    /// A warp's `cp.async`s.
    pub fn cp_asyncs(warp: usize) -> Self {
        Self::numbered(3, warp)
    }

    /// How far `fence.proxy.async` has made those visible to TMA and wgmma.
    pub fn fenced_cp_asyncs(warp: usize) -> Self {
        Self::numbered(5, warp)
    }

    /// A sequence of bulk copies: those of one mbarrier, or one thread's stores.
    pub fn copies(number: usize) -> Self {
        Self::numbered(4, number)
    }
}

#[derive(Clone, Default)]
pub struct Clock(Vec<u32>);

impl Clock {
    pub fn time(&self, agent: Agent) -> u32 {
        self.0.get(agent.0).copied().unwrap_or(0)
    }

    pub fn raise(&mut self, agent: Agent, time: u32) {
        self.0.resize(self.0.len().max(agent.0 + 1), 0);
        self.0[agent.0] = self.0[agent.0].max(time);
    }

    pub fn lower(&mut self, agent: Agent, time: u32) {
        if let Some(own) = self.0.get_mut(agent.0) {
            *own = time.min(*own);
        }
    }

    pub fn join(&mut self, other: &Self) {
        self.0.resize(self.0.len().max(other.0.len()), 0);
        self.0.iter_mut().zip(&other.0).for_each(|(own, &other)| *own = other.max(*own));
    }

    pub fn follows(&self, access: &Access) -> bool {
        self.time(access.agent) >= access.time
    }
}

/// One instruction's use of memory.
#[derive(Clone, Copy)]
pub struct Access {
    pub agent: Agent,
    pub time: u32,
    pub block: u32,
    pub line: u32,
    pub warp: u8,
    pub reads: bool,
    pub writes: bool,
    /// Atomic, volatile, relaxed, acquiring or releasing: two such accesses need no order.
    pub strong: bool,
}

impl Access {
    /// Whether a copy or a wgmma made it, and not the warp itself.
    pub fn is_asynchronous(&self) -> bool {
        self.agent != Agent::warp(self.warp.into())
    }

    /// Whether it is in the async proxy (TMA, wgmma), which needs a fence to see other writes.
    pub fn is_async_proxy(&self) -> bool {
        self.is_asynchronous() && self.agent != Agent::cp_asyncs(self.warp.into())
    }

    /// The agent that must have reached its time before an access in the async proxy.
    pub fn fence(&self) -> Agent {
        if self.is_asynchronous() { Agent::fenced_cp_asyncs(self.warp.into()) } else { Agent::fenced(self.warp.into()) }
    }

    pub fn describe(&self) -> String {
        let deed = if self.writes { "write" } else { "read" };
        let by = match self.agent {
            agent if agent == Agent::wgmmas(self.warp.into()) => "a wgmma of ",
            _ if self.is_asynchronous() => "a copy of ",
            _ => "",
        };
        format!("the {deed} by {by}warp {} at line {}", self.warp, self.line)
    }
}
