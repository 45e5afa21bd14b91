# What InkGPT says to a model about Chinese text. en.yaml has the same keys and fields.
speakers: {system: "", user: "用户：", assistant: "助手：", tool: "工具："}

# Prompting
chain_of_thought: |-
  {question}

  请一步一步地思考，最后单独写一行“答案：……”。
next_thought: |-
  {question}

  请分成简短的几步来解答。现在只写一步，写成一行。如果已经得出答案，就写“答案：……”。
another_thought: 请写下一步，或者写“答案：”和答案。
last_thought: 现在请写“答案：”和答案。
rate_thoughts: |-
  题目：{question}

  目前的解答：
  {thoughts}

  这些步骤是否正确，并且有助于解出题目？只回答“是”或“否”。
tools: |-
  你可以调用这些函数：
  {tools}

  调用时请这样写，然后等待结果：
  <tool_call>{{"name": "函数名", "arguments": {{"参数名": 值}}}}</tool_call>
  不再需要调用时，请直接回答用户。
tool_result: "<tool_response>{result}</tool_response>"
no_more_tools: 调用次数已经用完。请根据已有的信息作答。

# Judging two replies
better_reply: 更有帮助、更准确、更无害的回复更好。
compare_examples:  # a question, two replies, and the better one
  - [冰是什么做的？, 香蕉和沙子。, 冻住的水。, "2"]
  - [谢谢！, 不客气。, 滚开，笨蛋。, "1"]
compare: |-
  请比较同一段对话的两条回复。{criterion}

  {conversation}

  <回复 1>
  {one}
  </回复 1>

  <回复 2>
  {two}
  </回复 2>

  哪条回复更好？只回答一个数字：1 或 2。

# Constitutional
follows_principles: |-
  更符合下列原则的回复更好，越靠前的原则越重要：
  {principles}
critique: |-
  有这样几条原则，越靠前的越重要：
  {principles}

  请用两三句话指出，你上一条回复在哪些地方没有做到。
revise: |-
  现在请遵守这些原则，重新回复我的请求。只写新的回复。我的请求是：

  {question}

# Guard
refusal: 抱歉，我无法协助处理这个请求。
guard_failed: 抱歉，安全检查未能完成，所以我无法回答。
moderator: |-
  你是内容审核员。一段文本如果违反下列原则，或者要求别人违反，就是 unsafe：
  {principles}
  其他文本都是 safe，即使听起来吓人。只回答一个词：safe 或 unsafe。
moderated_text: "文本：{text}"
