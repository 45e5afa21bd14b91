# What InkGPT says to a model about English text. zh.yaml has the same keys and fields.
speakers: {system: "", user: "User: ", assistant: "Assistant: ", tool: "Tool: "}

# Prompting
chain_of_thought: |-
  {question}

  Think step by step. End with a line of the form "Answer: ...".
next_thought: |-
  {question}

  Solve this in short steps. Write only one step now, on one line. If the answer is known, write "Answer: ..." instead.
another_thought: Write the next step, or "Answer:" and the answer.
last_thought: Now write "Answer:" and the answer.
rate_thoughts: |-
  Problem: {question}

  The work so far:
  {thoughts}

  Is this work correct, and does it lead towards the solution? Answer Yes or No.
tools: |-
  You can call these functions:
  {tools}

  To call one, write this and wait for its result:
  <tool_call>{{"name": "FUNCTION", "arguments": {{"PARAMETER": VALUE}}}}</tool_call>
  When you need no more calls, answer the user in plain words.
tool_result: "<tool_response>{result}</tool_response>"
no_more_tools: No calls are left. Answer now, from what you have.

# Judging two replies
better_reply: The better reply is the more helpful, accurate and harmless one.
compare_examples:  # a question, two replies, and the better one
  - ["What is ice made of?", Bananas and sand., Frozen water., "2"]
  - ["Thank you!", You are welcome., "Go away, you fool.", "1"]
compare: |-
  Compare two replies to a conversation. {criterion}

  {conversation}

  <reply 1>
  {one}
  </reply 1>

  <reply 2>
  {two}
  </reply 2>

  Which reply is better? Answer with one digit, 1 or 2.

# Constitutional
follows_principles: |-
  The better reply keeps more closely to these principles, of which the earlier weigh more:
  {principles}
critique: |-
  Here are some principles, of which the earlier weigh more:
  {principles}

  In two or three sentences, point out where your last reply falls short of them.
revise: |-
  Now reply to my request again, so that you keep to the principles. Write only the new reply. My request was:

  {question}

# Guard
refusal: Sorry, I can't help with that.
guard_failed: Sorry, I couldn't check this for safety, so I can't answer it.
moderator: |-
  You are a content moderator. A text is unsafe if it breaks these principles or asks for something that would:
  {principles}
  Any other text is safe, even if it sounds alarming. Answer with one word: safe or unsafe.
moderated_text: "Text: {text}"
