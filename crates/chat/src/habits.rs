//! What a template shows, rather than refusing, dropping or moving it. It is found by trying.

use crate::{Error, Message, Role, preamble};

const SIGN: &str = "a text to look for";
const QUESTION: &str = "a question to look for";
const TOOL: &str = "a_tool_to_look_for";

#[derive(Clone, Copy, Debug)]
pub(crate) struct Habits {
    first_system: bool,
    first_developer: bool,
    later_system: bool,
    later_developer: bool,
    pub result_without_call: bool,
    /// Text before calls needs [`preamble::pack`]: while their turn goes on, and once it is over.
    packs_preamble: [bool; 2],
}

impl Habits {
    pub fn probe(render: impl Fn(&[Message]) -> Result<String, Error>) -> Result<Self, Error> {
        let text = |messages: &[Message]| match render(messages) {
            Err(Error::Refused(_) | Error::Failed(_)) => Ok(String::new()),
            other => other,
        };
        let (user, sign) = (|| Message::new(Role::User, QUESTION), |role| Message::new(role, SIGN));
        let first = |role| Ok::<_, Error>(text(&[sign(role), user()])?.contains(SIGN));
        // DeepSeek V4's template moves every system message to the start.
        let later = |role| {
            let text = text(&[user(), sign(role)])?;
            Ok::<_, Error>(text.find(SIGN) > text.find(QUESTION))
        };
        let [call, result] = Message::round(TOOL);
        let packs = |ending: &[Message]| {
            let is_in_place = |caller: &Message| {
                let round = [user(), caller.clone(), result.clone()];
                let text = text(&[&round, ending].concat())?;
                Ok::<_, Error>(text.find(SIGN).is_some_and(|at| Some(at) < text.find(TOOL)))
            };
            let mut caller = Message { content: SIGN.into(), ..call.clone() };
            if is_in_place(&caller)? {
                return Ok(false);
            }
            preamble::pack(&mut caller);
            is_in_place(&caller)
        };
        Ok(Self {
            first_system: first(Role::System)?,
            first_developer: first(Role::Developer)?,
            later_system: later(Role::System)?,
            later_developer: later(Role::Developer)?,
            result_without_call: later(Role::Tool)?,
            packs_preamble: [packs(&[])?, packs(&[Message::new(Role::Assistant, "a"), user()])?],
        })
    }

    /// The role under which instructions reach the model, if the template has one for this place.
    pub fn role(&self, wanted: Role, is_first: bool) -> Option<Role> {
        let shown = match is_first {
            true => [self.first_system, self.first_developer],
            false => [self.later_system, self.later_developer],
        };
        let roles =
            [Role::System, Role::Developer].into_iter().zip(shown).filter(|(_, shown)| *shown);
        roles.map(|(role, _)| role).min_by_key(|&role| role != wanted)
    }

    pub fn packs_preamble(&self, is_turn_over: bool) -> bool {
        self.packs_preamble[usize::from(is_turn_over)]
    }
}
