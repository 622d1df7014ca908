//! Putting what agents send into a shape that the model's template renders in full.
//!
//! A message that the template takes as it is stays as it is. Nothing is moved up, so the prompt
//! of a conversation that grows keeps its prefix.

use crate::{Message, Role, Template, ToolCall, syntax};

/// What a template shows, rather than refusing or dropping it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Habits {
    first_system: bool,
    first_developer: bool,
    later_system: bool,
    later_developer: bool,
    result_without_call: bool,
}

impl Habits {
    /// `shows` renders messages, and says whether the given text is in the result.
    pub fn probe(shows: impl Fn(&[Message], &str) -> bool) -> Self {
        const SIGN: &str = "a text to look for";
        let first = |role| shows(&[Message::new(role, SIGN), Message::new(Role::User, "a")], SIGN);
        let later = |role| shows(&[Message::new(Role::User, "a"), Message::new(role, SIGN)], SIGN);
        Self {
            first_system: first(Role::System),
            first_developer: first(Role::Developer),
            later_system: later(Role::System),
            later_developer: later(Role::Developer),
            result_without_call: later(Role::Tool),
        }
    }

    /// The role under which instructions reach the model, if the template has one for this place.
    fn role(&self, wanted: Role, is_first: bool) -> Option<Role> {
        let shown = match is_first {
            true => [self.first_system, self.first_developer],
            false => [self.later_system, self.later_developer],
        };
        let roles =
            [Role::System, Role::Developer].into_iter().zip(shown).filter(|(_, shown)| *shown);
        roles.map(|(role, _)| role).min_by_key(|&role| role != wanted)
    }
}

/// `lesson` tells a model of tools that its template would not show.
pub(crate) fn adapt(
    template: &Template,
    messages: &[Message],
    lesson: Option<String>,
) -> Vec<Message> {
    let mut messages = messages.to_vec();
    if let Some(lesson) = lesson {
        match messages.first_mut().filter(|first| first.is_instruction()) {
            Some(first) => append(&mut first.content, &lesson),
            None => messages.insert(0, Message::new(Role::System, lesson)),
        }
    }
    let mut adapted: Vec<Message> = Vec::with_capacity(messages.len());
    let mut messages = messages.into_iter().peekable();
    while let Some(mut message) = messages.next() {
        if message.is_instruction() {
            let role = template.habits().role(message.role, adapted.is_empty());
            match (role, adapted.as_mut_slice()) {
                (None, [first]) if first.is_instruction() => {
                    append(&mut first.content, &message.content)
                }
                _ => adapted.push(Message { role: role.unwrap_or(Role::User), ..message }),
            }
        } else if message.role == Role::Tool {
            let is_shown = template.calls_tools() && template.habits().result_without_call;
            adapted.push(if is_shown { message } else { as_user(&message) });
        } else if message.role == Role::Assistant && !message.tool_calls.is_empty() {
            let results = std::iter::from_fn(|| messages.next_if(|next| next.role == Role::Tool));
            let results = pair(&message.tool_calls, results);
            if template.syntax().calls.several == syntax::Several::Never {
                adapted.extend(one_at_a_time(&mut message, results));
            } else {
                adapted.push(message);
                let shown =
                    |(_, result)| if template.calls_tools() { result } else { as_user(&result) };
                adapted.extend(results.into_iter().map(shown));
            }
        } else {
            adapted.push(message);
        }
    }
    adapted
}

fn append(text: &mut String, more: &str) {
    if !text.is_empty() && !more.is_empty() {
        text.push_str("\n\n");
    }
    text.push_str(more);
}

fn as_user(result: &Message) -> Message {
    let [open, close] = syntax::RESULT;
    let mut message = Message::new(Role::User, format!("{}{close}", result.content));
    message.images.clone_from(&result.images);
    message.prepend(open);
    message
}

/// Names each result, and gives it the index of its call: by id, or else by name, or else by order.
fn pair(calls: &[ToolCall], results: impl Iterator<Item = Message>) -> Vec<(usize, Message)> {
    let mut waiting: Vec<usize> = (0..calls.len()).collect();
    let pair = |mut result: Message| {
        let by_id =
            waiting.iter().position(|&at| Some(&calls[at].id) == result.tool_call_id.as_ref());
        let by_name =
            || waiting.iter().position(|&at| Some(&calls[at].name) == result.name.as_ref());
        let place = by_id.or_else(by_name).unwrap_or(0);
        let index = if waiting.is_empty() { calls.len() - 1 } else { waiting.remove(place) };
        result.name.get_or_insert_with(|| calls[index].name.clone());
        (index, result)
    };
    results.map(pair).collect()
}

/// For a template that shows only a message's first call, takes a result to be that of the last
/// call, and refuses a call with both text and reasoning.
fn one_at_a_time(message: &mut Message, results: Vec<(usize, Message)>) -> Vec<Message> {
    if let Some(reasoning) = message.reasoning.as_mut().filter(|text| !text.is_empty()) {
        append(reasoning, &std::mem::take(&mut message.content));
    }
    let mut calls: Vec<_> = std::mem::take(&mut message.tool_calls).into_iter().map(Some).collect();
    let mut carry = |call| Message {
        tool_calls: vec![call],
        ..std::mem::replace(message, Message::new(Role::Assistant, ""))
    };
    let mut series = Vec::new();
    for (index, result) in results {
        series.extend(calls[index].take().map(&mut carry));
        series.push(result);
    }
    series.extend(calls.into_iter().flatten().map(carry));
    series
}
