//! A rendezvous that the ranks find through an exchange that they already have, such as MPI or a store.
//!
//! Only public keys and addresses pass through that. Each rank then fetches the token from rank 0, over a link of ours.

use std::fmt::Display;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Instant;

use ipnet::IpNet;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::rendezvous::{Invitation, Inviter, Rendezvous, check_size};
use crate::config::{Config, Token};
use crate::error::{Context, Error, Result};
use crate::job::roster::Member;
use crate::net::{Framed, Interrupt, KeyPair, Lobby, Pass, PublicKey, listen};
use crate::rank::Rank;

/// Room for one rank's message, which holds at most `MAX_ADDRESSES` addresses.
const BLOCK_BYTES: usize = 512;
const MAX_ADDRESSES: usize = 24;

/// A rank's network namespace and its addresses, other than those of loopback.
#[derive(Serialize, Deserialize)]
struct Interfaces {
    network: u64,
    addresses: Vec<IpNet>,
}

impl Rendezvous {
    /// Has the ranks find each other through whatever they already share: a key-value store, a folder, another
    /// library's job. Every rank calls this, and keeps the result until it has joined with the settings that
    /// [`configure`](Self::configure) gives.
    ///
    /// `exchange` is called twice, with 512 bytes. It returns those of all ranks in their order, and must bound its own
    /// wait. The bytes hold public keys and no secret: anyone may read them, but who can replace them can join the job.
    ///
    /// ```
    /// use sirtaki::{Communicator, Config, Rendezvous};
    /// # struct Store(std::cell::RefCell<std::collections::HashMap<String, Vec<u8>>>);
    /// # impl Store {
    /// #     fn set(&self, key: String, value: &[u8]) -> std::io::Result<()> { self.0.borrow_mut().insert(key, value.into()); Ok(()) }
    /// #     fn wait_for(&self, key: String) -> std::io::Result<Vec<u8>> { Ok(self.0.borrow()[&key].clone()) }
    /// # }
    /// # let (store, rank, size) = (Store(Default::default()), 0, 1);
    ///
    /// let (config, mut round) = (Config::from_env()?, 0);
    /// let rendezvous = Rendezvous::through(rank, size, &config, |own| {
    ///     round += 1;
    ///     store.set(format!("{round}/{rank}"), own)?;
    ///     (0..size).map(|rank| store.wait_for(format!("{round}/{rank}"))).collect()
    /// })?;
    /// let comm = Communicator::new(rendezvous.configure(rank, config))?;
    /// # Ok::<(), sirtaki::Error>(())
    /// ```
    pub fn through<E: Display>(
        rank: usize,
        size: usize,
        config: &Config,
        mut exchange: impl FnMut(&[u8]) -> Result<Vec<Vec<u8>>, E>,
    ) -> Result<Self> {
        check_size(size)?;
        if rank >= size {
            return Err(Error::misuse(format!("there is no rank {rank} in a job of {size}")));
        }
        let network = Member::this_process(Rank::new(rank), config)?.network;
        let (keys, interfaces) =
            (KeyPair::generate().or_could_not("make keys")?, Interfaces { network, addresses: addresses(config)? });
        let (all, public): (Vec<_>, Vec<PublicKey>) =
            swap(&(interfaces, keys.public), rank, size, &mut exchange)?.into_iter().unzip();
        let pass = Pass::for_keys(keys, public);
        let ip = choose(&all).ok_or_else(|| {
            Error::config("rank 0 has no address of its own that other hosts could reach; set SIRTAKI_INTERFACE")
        })?;
        let host = || {
            let (listener, address) = listen((ip, 0))?;
            let inviter = Inviter::Remote(Lobby::new(listener, pass.clone()));
            Ok((Self::serve(listen((ip, 0))?, Some(inviter), size, Token::generate()?)?, address))
        };
        let hosted: Option<Result<_>> = (rank == 0).then(host);
        let own = hosted.iter().flatten().next().map(|(_, address)| *address);
        let address = swap(&own, rank, size, &mut exchange)?.swap_remove(0);
        if let Some(hosted) = hosted {
            return hosted.map(|(service, _)| service);
        }
        let address = address.ok_or_else(|| Error::startup("rank 0 could not start the rendezvous"))?;
        let invitation = fetch_invitation(address, &pass, Instant::now() + config.peer_timeout);
        let failed = |cause| Error::startup(format!("rank {rank} could not reach rank 0 at {address}: {cause}"));
        Self::elsewhere(invitation.map_err(failed)?, size)
    }
}

fn fetch_invitation(address: SocketAddr, pass: &Pass, deadline: Instant) -> io::Result<Invitation> {
    let mut link = Framed::dial(address, pass, 0)?;
    link.send(&());
    Interrupt::new(&mut || false).wait(&mut link, deadline, Framed::recv)
}

/// Every rank's message.
fn swap<T: Serialize + DeserializeOwned, E: Display>(
    own: &T,
    rank: usize,
    size: usize,
    exchange: &mut impl FnMut(&[u8]) -> Result<Vec<Vec<u8>>, E>,
) -> Result<Vec<T>> {
    let failed = |cause: &dyn Display| Error::startup(format!("could not meet the other ranks: {cause}"));
    let mut block = [0; BLOCK_BYTES];
    postcard::to_slice(own, &mut block).expect("a block has room for the longest message");
    let all = exchange(&block).map_err(|cause| failed(&cause))?;
    if all.len() != size {
        return Err(failed(&format_args!("the exchange gave {} messages for {size} ranks", all.len())));
    } else if all[rank] != block {
        return Err(failed(&format_args!("the exchange did not give the message of rank {rank} in its place")));
    }
    let read = |(rank, block): (usize, &Vec<u8>)| {
        let message = postcard::from_bytes(block).ok().filter(|_| block.len() == BLOCK_BYTES);
        message.ok_or_else(|| failed(&format_args!("the exchange has changed the message of rank {rank}")))
    };
    all.iter().enumerate().map(read).collect()
}

fn addresses(config: &Config) -> Result<Vec<IpNet>> {
    let chosen = config.interface_address()?;
    let mut interfaces = if_addrs::get_if_addrs().or_could_not("list the network interfaces")?;
    interfaces
        .retain(|it| chosen.map_or(!it.is_loopback() && !it.is_link_local() && it.is_oper_up(), |ip| it.ip() == ip));
    interfaces.sort_by_key(|it| it.ip().is_ipv6());
    let with_prefix = |interface: &if_addrs::Interface| match &interface.addr {
        if_addrs::IfAddr::V4(address) => IpNet::new(address.ip.into(), address.prefixlen).ok(),
        if_addrs::IfAddr::V6(address) => IpNet::new(address.ip.into(), address.prefixlen).ok(),
    };
    Ok(interfaces.iter().filter_map(with_prefix).take(MAX_ADDRESSES).collect())
}

/// Rank 0's address, by looking and never by probing: one that no other host also has (as they all have Docker's
/// bridge), on the subnet that most of them are on.
fn choose(ranks: &[Interfaces]) -> Option<IpAddr> {
    let others = || ranks.iter().filter(|rank| rank.network != ranks[0].network);
    if others().next().is_none() {
        return Some(Ipv4Addr::LOCALHOST.into());
    }
    let count = |is_near: &dyn Fn(IpAddr) -> bool| {
        others().filter(|rank| rank.addresses.iter().any(|theirs| is_near(theirs.addr()))).count()
    };
    let unique = ranks[0].addresses.iter().filter(|own| count(&|theirs| theirs == own.addr()) == 0);
    unique.min_by_key(|own| std::cmp::Reverse(count(&|theirs| own.contains(&theirs)))).map(IpNet::addr)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn choice(ranks: &[(u64, &str)]) -> Option<String> {
        let interfaces = |&(network, nets): &(u64, &str)| Interfaces {
            network,
            addresses: nets.split_whitespace().map(|net| net.parse().unwrap()).collect(),
        };
        choose(&ranks.iter().map(interfaces).collect::<Vec<_>>()).map(|ip| ip.to_string())
    }

    #[test]
    fn rank_zero_listens_where_the_others_can_reach_it() {
        assert_eq!(choice(&[(1, "10.0.0.1/24"), (1, "10.0.0.1/24")]).unwrap(), "127.0.0.1");
        let docker = [(1, "172.17.0.1/16 192.168.9.1/24 10.0.0.1/24"), (2, "172.17.0.1/16 10.0.0.2/24")];
        assert_eq!(choice(&docker).unwrap(), "10.0.0.1");
        assert_eq!(choice(&[(1, "10.1.0.7/32"), (2, "10.2.0.9/32")]).unwrap(), "10.1.0.7");
        assert_eq!(choice(&[(1, ""), (2, "10.2.0.9/32")]), None);
    }
}
